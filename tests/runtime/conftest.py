import pytest


@pytest.fixture(params=["disk", "bucket"])
def place(request, tmp_path):
    """A folder that does not exist yet."""
    root = tmp_path if request.param == "disk" else request.getfixturevalue("store").url
    return f"{root}/runs/é 1"
