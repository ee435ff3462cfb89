"""Reads waits. This lies above the ledger and the limits, because a wait's explanation draws on both."""
