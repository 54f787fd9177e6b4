"""Builds container images from locks, and moves them between Docker daemons, registries and files."""
