"""Defines the `whywait` command. A subcommand is imported when it is used, so the clients start without Django."""

import gc
from pkgutil import resolve_name

import click

SERVER = ("up", "web", "follow", "worker", "beat", "migrate", "token", "import", "sweep", "backup", "restore")
# Each is the function of its name in the module of its name, in dashboard/client/. The light client has only these.
CLIENTS = ("why", "wait", "check", "run", "inject", "agent", "export", "apply")


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*SERVER, *CLIENTS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        # At Python's default, a fifth of start-up and of an import goes on looking for cycles among live objects.
        gc.set_threshold(50_000, 5, 10)
        command: click.Command | None = None
        if cmd_name in SERVER:
            command = resolve_name(f"dashboard.site.commands:{'import_' if cmd_name == 'import' else cmd_name}")
        elif cmd_name in CLIENTS:
            command = resolve_name(f"dashboard.client.{cmd_name}:{cmd_name}")
        return command


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="whywait")
def main() -> None:
    """Why is my build waiting?"""
