"""Defines the light client's `whywait` command."""

import os
import sys

import click

from dashboard.site import cli


class ClientCommands(cli.Commands):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(cli.CLIENTS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return server_command if cmd_name in cli.SERVER else super().get_command(ctx, cmd_name)


@click.command(add_help_option=False, context_settings={"ignore_unknown_options": True, "allow_extra_args": True})
@click.pass_context
def server_command(ctx: click.Context) -> None:
    """Hands over to the whole product if it is installed too, since the later install owns the `whywait` script."""
    from importlib.metadata import distributions  # It is slow to import, and the client commands do not need it.

    if not any(distributions(name="whywait")):
        raise click.ClickException(
            f"`whywait {ctx.info_name}` is a server command, and only the light client is installed here. "
            "Run it on the server, or install the whole product with `pip install .` at the repository's root."
        )
    os.execv(sys.executable, [sys.executable, "-P", "-m", "dashboard.site", *sys.argv[1:]])


@click.group(cls=ClientCommands, context_settings=cli.main.context_settings, help=cli.main.help)
@click.version_option(package_name="whywait-client")
def main() -> None:
    pass
