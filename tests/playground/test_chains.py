import numpy as np
import pytest

import cegrpo
import flaxvlm
from cegrpo.config.checks import check
from cegrpo.playground import MODELS, chains, small
from cegrpo.stages import splits


@pytest.mark.parametrize("steps", [1, 2, 8, chains.MOST_STEPS])
def test_the_teacher_is_as_often_right_at_every_depth(steps):
    problems = splits.read(f"playground:chains{steps}-sft", 1500).problems
    assert {len(chains.TASK.events(problem.trace)) for problem in problems} == {steps}
    right = [chains.TASK.answer(problem.trace) == problem.answer for problem in problems]
    assert np.mean(right) == pytest.approx(0.4, abs=0.04)


def test_every_step_can_go_wrong_and_the_preamble_seldom_does():
    slipped = []
    for problem in chains.problems("8-sft", 1000):
        start, *terms = (int(word[-1]) for word in problem.question.split()[1:])
        assert int(problem.answer) == (start + sum(terms)) % 10
        written = [int(line.removesuffix("</step>")[-1]) for line in problem.trace.splitlines()[12:-1]]
        slipped.append((np.diff([start, *written]) - [0, *terms]) % 10 != 0)
    preamble, *steps = np.mean(slipped, axis=0)
    assert 0.02 < preamble < 0.06 and min(steps) > 0.07


@pytest.mark.parametrize("steps", [1, chains.MOST_STEPS])
def test_the_preset_has_room_for_its_depth(steps):
    check(config := cegrpo.load_config(f"chains:{steps}"))
    (problem,) = splits.read(config.data.sft, 1).problems
    processor = flaxvlm.load_processor(MODELS[config.model.source])
    assert len(processor.prompt(problem.question, None).ids) <= config.prompt.max_tokens
    assert len(processor.tokenizer.encode_response(problem.trace)) == 43 + 6 * steps <= config.response.max_tokens


@pytest.mark.parametrize("name", ["0-sft", "17-sft", "8", "8-train", "x-test"])
def test_other_names_are_refused(name):
    with pytest.raises(cegrpo.UserError, match=r"1 to 16 steps|splits of chains"):
        splits.read(f"playground:chains{name}")


@pytest.mark.parametrize("steps", ["0", "17", "deep", ""])
def test_the_preset_refuses_other_depths(steps):
    with pytest.raises(cegrpo.UserError, match="1 to 16 steps"):
        cegrpo.load_config(f"chains:{steps}")


def test_the_recipe_makes_the_small_model(tmp_path):
    small.write(tmp_path / "made")
    for name in ("model.safetensors", "tokenizer.json"):
        assert (tmp_path / "made" / name).read_bytes() == (MODELS["playground:small"] / name).read_bytes()
