import os
import signal
import types
from pathlib import Path

import filelock
import pytest

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
# Whatever a test names, Google's clients find no credentials, and do not ask the cloud's metadata server for any.
os.environ["GOOGLE_APPLICATION_CREDENTIALS"], os.environ["NO_GCE_CHECK"] = "/dev/null/absent.json", "true"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["JAX_COMPILATION_CACHE_DIR"] = ""  # Not the user's own.
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits "ignore", and passes it on.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that runs the command in a process of its own, or needs a whole run, is slow."""
    for item in items:
        if {"cli", "smoke"} & set(item.fixturenames) and not item.get_closest_marker("by_hand"):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True, scope="session")
def quick_compilation(request):
    """A tiny model compiles for far longer than it runs. Commands in processes of their own are optimized as usual."""
    import jax

    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_compilation_cache_dir", str(request.config.cache.mkdir("compiled")))


@pytest.fixture(scope="session")
def shared_data():
    """Third-party samples that live beside the checkout."""
    path = Path(__file__).parents[2] / "shared" / "data"
    if not path.is_dir():
        pytest.skip("needs the third-party samples in ../shared/data")
    return path


@pytest.fixture
def store(monkeypatch):
    """An empty fake bucket, which is the only one that this test's clients and subprocesses can reach."""
    import fake_gcs

    with fake_gcs.serve() as store:
        for name, value in store.environment.items():
            monkeypatch.setenv(name, value)
        yield store


@pytest.fixture(scope="session")
def lasting(tmp_path_factory):
    """For what is slow to make. CI names a new folder, so that its several runs of pytest make each thing once."""
    return Path(os.environ.get("CEGRPO_TEST_CACHE") or tmp_path_factory.mktemp("lasting"))


@pytest.fixture(scope="session")
def cli(lasting):
    from commands import Commands

    return Commands(lasting / "compiled")


@pytest.fixture(scope="session")
def smoke(cli, lasting):
    """A finished, unbroken run on one device. Copy it before changing it."""
    path = lasting / "smoke run"
    with filelock.FileLock(lasting / "smoke.lock"):
        if not (path / "report.html").exists():
            cli("run", "--config=smoke", f"--workdir={path}")
    return path


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    from tiny import write_tiny_model

    return write_tiny_model(tmp_path_factory.mktemp("tiny") / "model")


@pytest.fixture(scope="session")
def world(tiny_folder):
    """A tiny model on one device, its processor, and three trunks."""
    import flaxvlm
    import plain

    model, processor = flaxvlm.load(tiny_folder, plain.one_device()), flaxvlm.load_processor(tiny_folder)
    return types.SimpleNamespace(
        model=model,
        policy=model.language,
        processor=processor,
        tokenizer=processor.tokenizer,
        allowed=processor.tokenizer.allowed,
        trunks=plain.make_trunks(model, processor),
    )
