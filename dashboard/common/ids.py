"""Bounds the ids that arrive in requests, because a database cannot compare a column with a number beyond 64 bits."""

LARGEST_ID = 2**63 - 1
ID_PATTERN = "[0-9]{1,18}"  # Any number of 18 digits is below `LARGEST_ID`.
