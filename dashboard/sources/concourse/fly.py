"""Writes the `fly` commands that advice gives. Names are quoted for a shell, and cannot be taken for flags."""

import shlex

from dashboard.sources.concourse import wire


def command(verb: str, **flags: str) -> str:
    return f"`fly {verb} {' '.join(f'--{flag}={shlex.quote(value)}' for flag, value in flags.items())}`"


def abort(build: wire.Build) -> str:
    return command("abort-build", build=str(build.id))


def prune(worker: str) -> str:
    return command("prune-worker", worker=worker)


def check(build: wire.Build, resource: str) -> str:
    return command("check-resource", resource=f"{build.pipeline}/{resource}", team=build.team_name)
