"""Tests of flaxvlm. `tests/` is on the import path, so a folder of that name would hide an editable install."""

import shutil

import pytest

import flaxvlm
from tiny import write_tiny_model


@pytest.fixture(scope="session")
def tied(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tied"), tied=True)


@pytest.fixture(scope="session")
def untied(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("untied"), tied=False, seed=1)


@pytest.fixture
def folder(untied, tmp_path):
    """A checkpoint that the test may change."""
    return shutil.copytree(untied, tmp_path / "model")


@pytest.fixture(scope="session")
def processor(untied):
    return flaxvlm.load_processor(untied)
