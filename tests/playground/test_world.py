import dataclasses
import functools
import json

import jax
import numpy as np
import pytest
import safetensors.numpy

import cegrpo
from cegrpo.playground import BASE_MODEL, pretrain, pretrain_data, teacher
from cegrpo.playground.figures import FIGURES, THEOREMS
from cegrpo.playground.problems import problems
from cegrpo.playground.puzzles import SPLITS, puzzles_by_kind

score = functools.partial(cegrpo.score, require_isolation=False)


def measure(points, name):
    ends = np.array([points[letter] for letter in name], float)
    if len(name) == 2:
        return np.linalg.norm(ends[0] - ends[1])
    a, b = ends[0] - ends[1], ends[2] - ends[1]
    return np.degrees(np.arccos(a @ b / np.linalg.norm(a) / np.linalg.norm(b)))


@pytest.mark.parametrize("figure", FIGURES, ids=lambda figure: figure.name)
def test_every_rule_holds_in_the_figure_and_no_mistake_does(figure):
    added = {"zigzag": {"F": (4, 6)}, "arrow": {"F": (5, 6)}, "segments": {"M": (6, 6)}}.get(figure.name, {})
    points = figure.points | added
    if figure.name == "bowtie":  # The sketch rounds the crossing of AD and BC to the grid.
        points["O"] = (6, 47 / 7)
        assert tuple(map(round, points["O"])) == figure.points["O"]
    for rule in figure.rules:
        inputs, value = [measure(points, name) for name in rule.inputs], measure(points, rule.target)
        assert rule.theorem.compute(*inputs) == pytest.approx(value), rule
        if rule.theorem.mistaken_for:
            assert rule.theorem.mistaken_for.compute(*inputs) != pytest.approx(value), rule


def test_splits_share_no_diagram_and_the_base_sees_no_held_out_one():
    diagrams = {split: {p.diagram_id for kind in puzzles_by_kind(split) for p in kind} for split in set(SPLITS)}
    assert len(set().union(*diagrams.values())) == sum(map(len, diagrams.values()))
    rng = np.random.default_rng(0)
    assert {pretrain_data.training_puzzle(rng).diagram_id for _ in range(2000)} <= diagrams["sft"] | diagrams["rl"]


def test_the_test_set_spans_the_world_and_its_questions_hold_no_value():
    test = problems("test", cegrpo.load_config("quickstart").data.limit.test)
    assert len({problem.id for problem in test}) >= 300
    assert {problem.metadata["steps"] for problem in test} == {1, 2, 3, 4, 5, 6}
    assert len({problem.metadata["family"] for problem in test}) == 4
    assert not any(character.isdigit() for problem in test for character in problem.question)


@pytest.mark.slow
def test_a_right_trace_of_each_kind_earns_the_full_reward_and_a_mistaken_one_stays_valid():
    kinds, mistaken = set(), []
    for puzzle, *_ in puzzles_by_kind("sft"):
        answer, trace = str(puzzle.solve()[-1].value), teacher.trace(puzzle, puzzle.solve())
        assert score(trace, answer).total == 1.3, trace
        mistaken.append(score(teacher.trace(puzzle, puzzle.solve(THEOREMS)), answer).total)
        kinds |= {event.kind for event in cegrpo.parse(trace).events}
    assert kinds == {"think", "reference", "auxiliary", "coordinate"}
    assert set(mistaken) == {0.3, 1.3}


def test_the_base_models_lessons_hold_no_tag_and_no_plan():
    rng = np.random.default_rng(0)
    replies = "".join(pretrain_data.draw_lesson(phase.mix, rng).reply for phase in pretrain.PHASES for _ in range(300))
    assert "plt.text" in replies
    assert "<" not in replies
    assert "PLAN" not in replies


def test_the_base_model_is_small():
    assert 1e6 < sum(file.stat().st_size for file in BASE_MODEL.iterdir()) < 5e6


@pytest.mark.by_hand
def test_the_recipe_trains_every_weight_and_makes_the_shipped_tokenizer(tmp_path, request):
    jax.config.update("jax_disable_most_optimizations", False)  # This one runs for longer than it compiles.
    request.addfinalizer(lambda: jax.config.update("jax_disable_most_optimizations", True))
    losses = pretrain.pretrain(tmp_path / "base", (dataclasses.replace(pretrain.PHASES[0], steps=60),))
    assert losses[-1] < losses[0] / 3
    trained = safetensors.numpy.load_file(tmp_path / "base" / "model.safetensors")
    assert all(array.any() for array in trained.values())  # Biases start at zero.
    for file in BASE_MODEL.glob("*.json"):
        assert json.loads((tmp_path / "base" / file.name).read_bytes()) == json.loads(file.read_bytes()), file.name
