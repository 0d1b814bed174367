"""A file for each command. Each is a function of the public API."""
