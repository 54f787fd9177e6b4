"""Runs ranks that are not the host's children, such as those in containers or on other machines.

An agent (`repro node`, in `serve.py`) runs on each node. It starts the node's ranks and streams their records to the
host as `messages.py` defines. On the host, `watch.py` follows the nodes through the interfaces in `nodes.py`.
"""
