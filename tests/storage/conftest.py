import pytest

import fake_gcs


@pytest.fixture
def store(monkeypatch):
    with fake_gcs.serve() as store:
        for name, value in store.environment.items():
            monkeypatch.setenv(name, value)
        yield store


@pytest.fixture(params=["disk", "bucket"])
def place(request, tmp_path):
    """A folder that does not exist yet."""
    root = tmp_path if request.param == "disk" else request.getfixturevalue("store").url
    return f"{root}/runs/é 1"
