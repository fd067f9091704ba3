import pytest

from cegrpo.tasks.sandbox import Sandbox


@pytest.fixture(scope="session")
def sandbox():
    with Sandbox(workers=1, cpu_seconds=1, require_isolation=False) as sandbox:
        yield sandbox
