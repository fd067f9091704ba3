"""A fake cloud. PATH holds only the fakes and a few shell tools, so no test can reach a real gcloud or xpk."""

import importlib
import json
import os
import shlex
import shutil
import sys
import time
from pathlib import Path

import pytest

LAUNCH = Path(__file__).parents[2] / "launch"
PYTHON = shlex.quote(sys.executable)
FAKES = shlex.quote(str(Path(__file__).with_name("fake_tools.py")))

SCRIPTS = {
    "bin/gcloud": f'exec {PYTHON} -S {FAKES} gcloud "$@"',
    "bin/xpk": f'exec {PYTHON} -S {FAKES} xpk "$@"',
    "bin/python3": f"""
        [ "$1 $2 $3" = "-m pip install" ] || exec {PYTHON} -S "$@"
        mkdir -p "${{5#--target=}}/bin" && cp "$CLOUD/uv" "${{5#--target=}}/bin"
    """,
    "uv": """
        if [ "$1" = venv ]; then mkdir -p "$4/bin" && cp "$CLOUD/python" "$CLOUD/cegrpo" "$4/bin"; exit; fi
        [ -f requirements.txt ] && [ ! -f "$CLOUD/broken" ] && echo "$@" >"$HOME/installed"
    """,
    "python": f'PYTHONPATH="$CLOUD" exec {PYTHON} "$@"',
    # The nth start on a worker runs the nth line of the plan, once every worker has got that far.
    "cegrpo": """
        trap 'signalled=1' TERM
        count() { sed -n '$=' "$CLOUD/starts$1" 2>/dev/null; }
        all_started() {
            for home in "$HOME"/../*; do [ "$(count "${home##*/}")" = "$(count $worker)" ] || return; done
        }
        train() {
            : >"$HOME/training"
            until [ -f "$CLOUD/finish" ]; do
                [ "$signalled" ] && [ "$1" != deaf ] && echo saved && exit 143
                sleep 0.1
            done
        }
        worker=${HOME##*/}
        printf '%s\\0' "$@" >"$HOME/arguments"
        printf %s "$SECRET" >"$HOME/secret"
        echo $$ >>"$CLOUD/starts$worker"
        echo "hello from $worker"
        until all_started || [ -f "$CLOUD/finish" ]; do sleep 0.05; done
        eval "$(sed -n "$(count $worker)p" "$CLOUD/plan")"
    """,
}

GCSFS = """
from fsspec.implementations.memory import MemoryFileSystem as GCSFileSystem
GCSFileSystem._strip_protocol = classmethod(lambda cls, path: "/" + path.removeprefix("gs://").strip("/"))
GCSFileSystem().pipe({"gs://b/my data/sft.jsonl": b"rows", "gs://b/my data/images/a.png": b"png", "gs://b/x": b""})
"""


class Cloud:
    def __init__(self, folder, checkout):
        self.folder, self.checkout = folder, checkout
        self.slices = 1

    @property
    def homes(self):
        return [self.folder / "workers" / str(number) for number in range(2 * self.slices)]

    @property
    def copies(self):
        return [home / "cegrpo-launch" / "checkout" for home in self.homes]

    def tpu(self, *argv):
        return importlib.import_module("tpu").main(argv)

    def gke(self, *argv):
        return importlib.import_module("gke").main(argv)

    def plan(self, *lines):
        (self.folder / "plan").write_text("\n".join(lines) + "\n")

    def request(self):
        path = self.folder / "request.json"
        return json.loads(path.read_text()) if path.exists() else None

    def calls(self, word=None):
        path = self.folder / "calls"
        calls = map(json.loads, path.read_text().splitlines() if path.exists() else [])
        return [call for call in calls if word is None or word in call]

    def starts(self):
        return [len(path.read_text().split()) for path in sorted(self.folder.glob("starts*"))]

    def arguments(self, worker):
        return os.fsdecode((self.homes[worker] / "arguments").read_bytes()).split("\0")[:-1]

    def wait_for_training(self):
        deadline = time.monotonic() + 120
        while not all((home / "training").exists() for home in self.homes):
            assert time.monotonic() < deadline
            time.sleep(0.01)


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    folder, checkout = tmp_path / "the cloud", tmp_path / "my checkout"
    (folder / "bin").mkdir(parents=True)
    for tool in ("bash", "cp", "mkdir", "sed", "sleep", "tail"):
        (folder / "bin" / tool).symlink_to(shutil.which(tool))
    for name, text in SCRIPTS.items():
        (folder / name).write_text(f"#!{shutil.which('bash')}\n{text}\n")
        (folder / name).chmod(0o755)
    (folder / "gcsfs.py").write_text(GCSFS)
    (checkout / "launch").mkdir(parents=True)
    (checkout / "requirements.txt").touch()
    shutil.copy(LAUNCH / "worker.py", checkout / "launch")

    monkeypatch.setenv("PATH", str(folder / "bin"))
    monkeypatch.setenv("CLOUD", str(folder))
    monkeypatch.syspath_prepend(LAUNCH)
    monkeypatch.setattr("job.CHECKOUT", checkout)
    monkeypatch.setattr("slices.POLL_SECONDS", 0.01)
    cloud = Cloud(folder, checkout)
    cloud.plan("exit 0")
    yield cloud
    (folder / "finish").touch()


@pytest.fixture
def installed(cloud):
    return install(cloud, node_id="pod")


@pytest.fixture
def two_installed(cloud):
    cloud.slices = 2
    return install(cloud, node_id=None, node_count="2", node_prefix="pod")


def install(cloud, **nodes):
    """Active slices as `install` leaves them, made directly because that is quicker."""
    request = {"names": ["pod"], "accelerator_type": "v6e-64", **nodes}
    (cloud.folder / "request.json").write_text(json.dumps(request))
    (cloud.folder / "states").write_text("ACTIVE")
    for copy in cloud.copies:
        copy.mkdir(parents=True)
        (copy.parent / "venv" / "bin").mkdir(parents=True)
        (copy.parent / "installed").touch()
        shutil.copy(LAUNCH / "worker.py", copy.parent)
        for program in ("python", "cegrpo"):
            shutil.copy(cloud.folder / program, copy.parent / "venv" / "bin")
    return cloud


@pytest.fixture
def awkward():
    """Words that some layer between the user and a worker would mangle, or run."""
    return [
        "--config.train.row_lengths=(4096,16384)",
        "two  spaces ",
        'it\'s "quoted"',
        "$(echo ran) `echo ran` $HOME $(SECRET) $$ !!",
        "line\nbreak\r\n\ttab",
        "; exit 9 # & | > * ~ {a,b} {0} %s %USER%",
        "back\\slash\\n\\",
        "∠ABC = 30°\u2028 📐",
        "",
        "--",
        "--help",
    ]
