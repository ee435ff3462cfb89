import click


@click.command()
def inject() -> None:
    raise NotImplementedError
