"""`cegrpo data synthesize`."""

from cegrpo.cli.command import Commands


def add(data: Commands) -> None:
    pass
