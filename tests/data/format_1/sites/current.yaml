# For a shell inside a container: use its Python and its packages as they are.
runtime: current
