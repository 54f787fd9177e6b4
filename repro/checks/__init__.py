"""Turns records into findings, a cause and a status. Reads files and nothing else."""
