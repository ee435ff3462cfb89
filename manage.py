#!/usr/bin/env python
"""Django's commands, and the server commands of `whywait`."""

import os
import sys

from django.core.management import execute_from_command_line

from dashboard.site import cli

if __name__ == "__main__":
    command = sys.argv[1] if len(sys.argv) > 1 else "help"
    # With arguments, `migrate` is Django's own.
    if command in cli.SERVER and (command != "migrate" or len(sys.argv) == 2):
        cli.main()
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "dashboard.site.settings")
    execute_from_command_line()
    if command in ("help", "--help") and len(sys.argv) <= 2:
        print("\n[whywait]", *sorted(cli.SERVER), sep="\n    ")
