"""What the host and the worker exchange. Standard library only, Python 3.10 and later."""
