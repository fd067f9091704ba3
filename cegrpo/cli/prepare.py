"""`cegrpo data prepare`."""

from cegrpo.cli.command import Commands


def add(data: Commands) -> None:
    pass
