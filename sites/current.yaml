# Use this site from a shell inside a container. The ranks run with its Python and its packages as they are.
runtime: current
