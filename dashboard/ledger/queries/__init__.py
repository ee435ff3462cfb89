"""Reads sources, nodes, work and allocations for a viewer. Waits are read through `dashboard.waits.queries`."""
