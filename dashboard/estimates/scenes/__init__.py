"""Each module reads one kind of queue from the database, as a scene for `dashboard.forecast`."""
