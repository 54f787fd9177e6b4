"""The launchers. Each one starts the ranks of a launch somewhere, and watches them until they end.

To add one, define a `repro.launch.base.Launcher` in a new file here, and give it a row in
`repro/registry/launchers.py`. If its ranks run in containers or on other machines, subclass `NodeGroup` and pass that
to `watch_nodes`, which does the rest. `tests/toy_launcher.py` is a complete example.
"""
