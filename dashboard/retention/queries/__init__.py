"""Reads failures and retention rules for a viewer."""
