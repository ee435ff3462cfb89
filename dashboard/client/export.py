"""Defines `whywait export`, which prints the server's settings."""

import click

from dashboard.client import server
from dashboard.client.apply import request


@click.command()
def export() -> None:
    """Print the server's settings as YAML, without secrets.

    `whywait apply` reads this form. WHYWAIT_TOKEN needs the admin scope.
    """
    response = request("GET")
    # A proxy may answer with its own sign-in page, which must not replace a file in git.
    if not response.is_success or not response.headers.get("Content-Type", "").startswith("application/yaml"):
        raise click.ClickException(server.complaint(response))
    click.echo(response.content, nl=False)
