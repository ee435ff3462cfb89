"""Tells the tests that wait from those that compute, so that a run can keep its cores busy to the end."""

SERVER_FIXTURES = {"product", "fleet", "lab", "control_plane", "browser", "replay", "shell"}


def mostly_waits(item):
    """Says whether the test spends most of its time waiting for servers."""
    starts_servers = not SERVER_FIXTURES.isdisjoint(item.fixturenames) or hasattr(item.module, "Product")
    return bool(starts_servers or item.get_closest_marker("xdist_group")) and not item.get_closest_marker("cpu_bound")


def commits(item):
    """Says whether the test commits its writes, so that its other threads can see them."""
    marker = item.get_closest_marker("django_db")
    return "transactional_db" in item.fixturenames or bool(marker and marker.kwargs.get("transaction"))


def likely_length(item):
    """Ranks the tests that wait for other processes highest. They start first, and short ones fill the cores last."""
    return (
        bool(item.get_closest_marker("timeout")),
        bool(item.get_closest_marker("xdist_group")),
        "lab" in item.fixturenames,
        mostly_waits(item),
        bool(item.get_closest_marker("cpu_bound")),
        bool(item.get_closest_marker("slow")),
        hasattr(item.module, "st"),  # The module has property-based tests.
        commits(item),  # The test has threads, and waits for them.
    )
