"""`make bench` runs them all, each in a process of its own. `make bench ARGS="pages gate"` runs some."""

import subprocess
import sys

NAMES = [
    "importing",
    "following",
    "explaining",
    "explaining_kubernetes",
    "pages",
    "viewers",
    "gate",
    "gate_load",
    "delays",
    "history",
    "estimates",
    "what_if",
    "what_if_nomad",
    "concourse",
    "pushed",
    "failures",
    "alerts",
    "boost",
]

failed = False
for name in sys.argv[1:] or NAMES:
    print(f"\n== {name}", flush=True)
    failed |= subprocess.run([sys.executable, "-m", f"tests.benchmarks.{name}"]).returncode != 0
sys.exit(failed)
