"""Tests of flaxvlm. `tests/` is on the import path, so a folder of that name would hide an editable install."""

import shutil

import pytest

import flaxvlm
from parity import TINY_MODELS


@pytest.fixture(scope="session")
def tied(tmp_path_factory):
    return TINY_MODELS["tied"](tmp_path_factory.mktemp("tied"))


@pytest.fixture(scope="session")
def untied(tmp_path_factory):
    return TINY_MODELS["untied"](tmp_path_factory.mktemp("untied"))


@pytest.fixture(scope="session")
def smol(tmp_path_factory):
    return TINY_MODELS["smol"](tmp_path_factory.mktemp("smol"))


@pytest.fixture
def folder(untied, tmp_path):
    """A checkpoint that the test may change."""
    return shutil.copytree(untied, tmp_path / "model")


@pytest.fixture(scope="session")
def processor(untied):
    return flaxvlm.load_processor(untied)
