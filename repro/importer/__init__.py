"""Turns the text of a bug report into a draft case, for `repro import`.

The importer never runs anything that a report contains, and uses no network. Whenever it has to guess or to leave
something out, it records an open question (`questions`). `draft` calls these stages in order:

1. `report` decodes the pasted text or GitHub's JSON, and splits the Markdown into numbered lines.
2. `shell` finds the shell statements among those lines, and expands their variables and loops.
3. `runs` keeps the commands that run Thunder's benchmark, and reads their flags and environment variables.
   `topology` works out the nodes and GPUs of each.
4. `claims` reads what the report complains of, from a traceback or from its words.
5. `environment` chooses the date, and the stack of public builds that is nearest to the reporter's.
6. `flag_review` changes the flags that a case would refuse, and asks about flags that only the prose mentions.
7. `memory_figures` reads the peak memory in the report's tables, and matches each figure to a run.
8. `variants` groups the runs into cells and variants, and gives each cell a reference.
9. `claims` writes the `invariants` and the `bug`, and `draft` prints the case as YAML.

A report with no such command may have a script of its own. After stage 2, `script_source` then finds that script,
`script_stack` chooses its packages, `script_runs` reads its commands, `script_claims` reads what it does wrong, and
`script_draft` puts those together. For both kinds of report, `outcomes` reads which commands are said to fail.
"""
