"""The Python API, on a finished run. Training through it is in test_notebook.py."""

import dataclasses
import io
import json
import logging
import shutil
import signal
import subprocess
import sys
import weakref

import jax
import numpy as np
import pytest
from PIL import Image

import cegrpo
import flaxvlm
from cegrpo.api import session
from cegrpo.playground import BASE_MODEL
from cegrpo.runtime import lock, multihost
from cegrpo.runtime.errors import DataError
from cegrpo.stages import pipeline
from cegrpo.stages.setup import Setup
from examples import TRACE

pytestmark = pytest.mark.slow
HOSTILE = "<script>alert(1)</script>"


@pytest.fixture(scope="module")
def experiment(smoke, tmp_path_factory):
    level = logging.getLogger("cegrpo").level
    experiment = cegrpo.Experiment(workdir=shutil.copytree(smoke, tmp_path_factory.mktemp("api") / "run"))
    experiment.config.sandbox.workers, experiment.config.sampler.slots = 1, 4
    yield experiment
    session.release()
    logging.getLogger("cegrpo").setLevel(level)


@pytest.fixture(scope="module")
def tested(smoke):
    """The place and the row of the first valid response in the run's own test of its last weights."""
    rows = map(json.loads, (smoke / "eval" / "rl.jsonl").read_text().splitlines())
    return next((place, row) for place, row in enumerate(rows) if row["valid"] and "<think>" in row["response"])


@pytest.fixture(scope="module")
def response(experiment, tested):
    return experiment.respond(experiment.problems()[tested[0]])


@pytest.fixture(scope="module")
def tree(experiment, response):
    return experiment.fork(response, "think")


def test_a_greedy_response_is_the_one_that_the_run_was_tested_on(response, tested):
    row = tested[1]
    assert (response.problem.id, response.text, response.answer) == (row["id"], row["response"], row["answer"])
    assert (response.reward, response.stage) == (pytest.approx(row["reward"]), "rl")
    assert response.events == cegrpo.parse(response.text).events


def test_an_image_of_ones_own_is_a_file_or_a_picture(experiment, response, tmp_path):
    problem, file = response.problem, tmp_path / "é 1.png"
    file.write_bytes(problem.image)
    for image in (file, Image.open(io.BytesIO(problem.image))):
        own = experiment.respond(problem.question, image)
        assert (own.token_ids, own.reward, own.score) == (response.token_ids, None, None)
    with pytest.raises(ValueError, match="Problem that has one"):
        experiment.fork(own, 0)
    assert experiment.respond(dataclasses.replace(problem, image=str(file))) == response
    file.write_bytes(next(other.image for other in experiment.problems() if other.image != problem.image))
    assert experiment.respond(problem.question, file).text != response.text


def test_branches_share_the_sampled_ids_up_to_the_event(experiment, response, tree):
    index, think = next(pair for pair in enumerate(response.events) if pair[1].kind == "think")
    assert response.text[: think.start].startswith(tree.prefix)
    assert think.start - len(tree.prefix) < 4  # The tag's first token may begin with the end of the line before.
    tokenizer = flaxvlm.load_processor(BASE_MODEL).tokenizer
    cut = [tokenizer.decode(response.token_ids[:n]) for n in range(len(response.token_ids))].index(tree.prefix)
    assert [branch.token_ids[:cut] for branch in tree.branches] == [response.token_ids[:cut]] * 4
    rewards = np.array([branch.reward for branch in tree.branches])
    assert tree.advantages == pytest.approx((rewards - rewards.mean()) / (rewards.std() + 1e-6), abs=1e-5)
    assert experiment.fork(response, index) == tree
    assert experiment.fork(response, index, seed=1) != tree


def test_results_show_themselves_and_text_stays_text(response, tree):
    posed = dataclasses.replace(response.problem, question=HOSTILE, choices=("three", "<b>four</b>"))
    trace = cegrpo.parse(TRACE.replace("</think>", f"{HOSTILE}</think>"))
    for shown in (posed, trace, dataclasses.replace(response, problem=posed)):
        page = shown._repr_html_()
        assert ("&lt;script&gt;alert(1)" in page, "<script" in page, "<b>four" in page) == (True, False, False)
    assert "&lt;b&gt;four" in posed._repr_html_()
    assert posed._repr_html_().count("<img") == 1
    assert response._repr_html_().count("<img") == 2  # The diagram, and what the response's code draws.
    assert tree._repr_html_().count("<img") >= 2
    assert all(len(repr(shown)) < 120 for shown in (response, tree))


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda e, r: e.respond(r.problem, stage="SFT"), ValueError, "one of base, sft, rl"),
        (lambda e, r: e.respond(r.problem, temperature=float("nan")), ValueError, "temperature must be"),
        (lambda e, r: e.respond(r.problem, seed=-1), ValueError, "seed must be"),
        (lambda e, r: e.respond([r.problem]), TypeError, "one Problem"),
        (lambda e, r: e.respond("Find x.", "absent.png"), FileNotFoundError, "absent.png"),
        (lambda e, r: e.respond("Find x.", b"no picture"), DataError, "corrupt"),
        (lambda e, r: e.respond("Find x.", np.zeros((8, 8))), TypeError, "Pillow image"),
        (lambda e, r: e.respond("Find x. " * 100), DataError, "over prompt.max_tokens"),
        (lambda e, r: e.fork(r, 99), ValueError, "no event 99: .*0: '"),
        (lambda e, r: e.fork(r, 0, branches=0), ValueError, "branches must be"),
        (lambda e, r: e.fork(r.text, 0), TypeError, "takes a Response"),
        (lambda e, r: e.fork(dataclasses.replace(r, events=()), 0), ValueError, "breaks the protocol"),
        (lambda e, r: e.fork(dataclasses.replace(r, token_ids=(1, 2)), 0), ValueError, "another tokenizer"),
        (lambda e, r: e.problems("train"), ValueError, "one of sft, rl, validation, test"),
        (lambda e, r: cegrpo.Experiment("smoke"), TypeError, "workdir="),
        (lambda e, r: cegrpo.Experiment(workdir=e.workdir / "new"), ValueError, "holds no run yet"),
        (lambda e, r: cegrpo.Experiment({"rl.step": 1}, e.workdir), ValueError, "Did you mean rl.steps"),
        (lambda e, r: cegrpo.Experiment("colab", e.workdir / "new").sft(), ValueError, "set experiment.config.data"),
    ],
)
def test_a_bad_call_says_what_to_do(experiment, response, call, kind, message):
    with pytest.raises(kind, match=message):
        call(experiment, response)


def test_weights_are_read_once_and_are_gone_before_a_stage_begins(experiment, response, monkeypatch):
    monkeypatch.setattr(Setup, "load_policy", None)
    assert experiment.respond(response.problem) == response
    with lock.held(experiment.workdir):  # Responding holds no lease.
        pass
    weights = weakref.ref(jax.tree.leaves(session._held.weights.policy)[0])
    workers = [worker._process for worker in session._held.opened[2].scorer.sandbox._workers]
    left = []
    monkeypatch.setattr(
        pipeline, "run_stage", lambda *_: left.append((weights(), [w for w in workers if w.poll() is None]))
    )
    cegrpo.Experiment(workdir=experiment.workdir).rl()
    assert (len(workers), left) == (1, [(None, [])])


def test_an_interrupt_stops_at_a_meeting_and_its_traceback_keeps_no_weights(experiment, monkeypatch):
    kept = []

    def train(*_):
        weights = jax.numpy.ones(3)
        signal.raise_signal(signal.SIGINT)
        kept.append(weakref.ref(weights))
        multihost.stop_if_asked()
        pytest.fail("It went on")

    monkeypatch.setattr(pipeline, "run_stage", train)
    with pytest.raises(KeyboardInterrupt, match="again to resume") as remembered:
        experiment.rl()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert kept[0]() is not None
    monkeypatch.setattr(pipeline, "run_stage", lambda *_: kept.append(kept[0]()))
    experiment.rl()
    assert (kept[1], remembered.value.__traceback__ is None) == (None, False)


def test_finished_stages_do_nothing_and_the_report_has_their_results(experiment, smoke):
    summary = json.loads((smoke / "summary.json").read_text())
    report = experiment.run()
    assert experiment.evaluate("sft") == summary["sft"] != summary["base"]
    assert (experiment.workdir / "metrics.jsonl").read_bytes() == (smoke / "metrics.jsonl").read_bytes()
    assert repr(report) == (smoke / "results.md").read_text().strip()
    assert f"{summary['sft']['valid']:.1%}" in report._repr_html_()


def test_advice_is_for_python(tmp_path):
    with pytest.raises(cegrpo.UserError, match=r"run `experiment\.sft\(\)`"):
        cegrpo.Experiment("smoke", tmp_path / "run").rl()


def test_importing_is_light_and_an_experiment_sets_the_cache_even_after_jax(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    script = """
import sys, cegrpo
print({"jax"} & set(sys.modules), all(getattr(cegrpo, name) for name in cegrpo.__all__))
import jax
cegrpo.Experiment("smoke", "run")
print(jax.config.jax_compilation_cache_dir)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True, timeout=300)
    assert printed.splitlines() == ["set() True", str(tmp_path / "cegrpo" / "jax")]
