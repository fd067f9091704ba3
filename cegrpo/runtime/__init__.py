"""Hosts, files, the workdir, errors and the loading of a user's code."""
