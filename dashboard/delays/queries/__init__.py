"""Reads delays, demand and the Prometheus figures for a viewer."""
