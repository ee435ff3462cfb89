"""Reviews a window of the past from the ledger's own rows. It stores nothing."""
