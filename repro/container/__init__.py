"""Turns locks into an image, through the Docker SDK."""
