"""Exports and applies the server's settings as one YAML file."""
