"""Settings for the runtime of Go, in which Nomad and Kubernetes are written."""

import os


def go_environment():
    """Saves CPU time in tests, with fewer garbage collections and no threads that spin. Benchmarks get the defaults."""
    return os.environ | ({"GOGC": "400", "GOMAXPROCS": "1"} if "PYTEST_VERSION" in os.environ else {})
