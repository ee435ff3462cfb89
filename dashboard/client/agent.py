import click


@click.command()
def agent() -> None:
    raise NotImplementedError
