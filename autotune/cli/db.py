import click


@click.group()
def db():
    pass
