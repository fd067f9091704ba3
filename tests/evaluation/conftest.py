import argparse
import json
import types

import numpy as np
import pytest
from PIL import Image

from cegrpo.cli import benchmarks
from cegrpo.cli.main import main
from cegrpo.config.keys import defaults
from cegrpo.evaluation.store import Response
from cegrpo.runtime.workdir import Workdir
from cegrpo.types import Skipped


class FakeRun:
    """A run whose model is `say(problem, draw)`. A draw depends on what a real one's random numbers do."""

    def __init__(self, path, writes=True):
        self.config, self.folder = defaults(), Workdir(path, writes)
        self.config.sandbox.workers, self.config.sandbox.require_isolation = 1, False
        self.chunk_size, self.step, self.weights = 4, 30, np.ones(3, np.float32)
        self.say = lambda problem, draw: f"<answer>{problem.answer}</answer>"
        self.calls = []

    def from_leader(self, function):
        return json.loads(json.dumps(function()))

    def responder(self, stage, instruction):
        def respond(problems, decoding, samples, seed):
            self.calls.append(types.SimpleNamespace(problems=problems, instruction=instruction, decoding=decoding))
            texts = [[self.say(p, (*seed, i, n)) for n in range(samples)] for i, p in enumerate(problems)]
            return [
                own[0] if isinstance(own[0], Skipped) else [Response(t, len(t), t.endswith("...")) for t in own]
                for own in texts
            ]

        self.folder.create({})
        respond.stage, respond.step, respond.policy = stage or "rl", self.step, self.weights
        respond.rollouts = types.SimpleNamespace(prompter=types.SimpleNamespace(instruction="Use Code-CoT."))
        return respond

    def evaluate(self, *flags):
        parser = argparse.ArgumentParser()
        parser.add_argument("--stage")
        benchmarks.add_eval_flags(parser)
        benchmarks.check_flags(args := parser.parse_args(flags))
        report, self.page = benchmarks.evaluate(args, self)
        return report


@pytest.fixture
def new_run(tmp_path):
    return lambda name, **options: FakeRun(tmp_path / name, **options)


@pytest.fixture
def run(new_run):
    return new_run("run")


@pytest.fixture
def write_rows(tmp_path):
    Image.new("RGB", (8, 8), "white").save(tmp_path / "a.png")

    def write(name, rows):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return write


@pytest.fixture
def quiz(write_rows):
    """The flag for ten problems, whose ids and answers are 1 to 10."""
    rows = [{"id": n, "image": "a.png", "question": f"Find x{n}.", "answer": n} for n in range(1, 11)]
    return f"--benchmark={write_rows('quiz.jsonl', rows)}"


@pytest.fixture
def cli(capsys):
    """Runs a command, and gives its JSON, or its message if it fails."""

    def call(*arguments):
        capsys.readouterr()
        status = main([*map(str, arguments), "--json"])
        output = capsys.readouterr()
        return output.err if status else json.loads(output.out)

    return call
