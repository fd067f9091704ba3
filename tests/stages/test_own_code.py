import pytest

import cegrpo
from cegrpo.stages import own_code
from cegrpo.tasks.geometry.reward import GEOMETRY


def config_with(tmp_path, key, code):
    (tmp_path / "mine.py").write_text(code)
    config = cegrpo.load_config("smoke")
    config.update_from_flattened_dict({key: f"{tmp_path}/mine.py:f"})
    return config


@pytest.mark.parametrize(
    ("key", "code", "message"),
    [
        ("harvest.selector", "def f(events, rng, settings): return events[0].kind", "not the index of one"),
        ("rl.advantage", "def f(rewards): return rewards.mean()", "not a finite number for each"),
        ("rl.loss", "def f(tokens, settings): tokens.logprobs", "it gave None"),
        ("rl.loss", "def f(tokens, settings): return tokens.logprobs, {'c': 0.5}", "metric 'c' .* it gave"),
        ("rl.loss", "def f(tokens, settings): return tokens.weights * tokens.logprobs.mean()", "mixes tokens"),
    ],
)
def test_a_wrong_return_is_found_before_anything_is_trained(key, code, message, tmp_path):
    with pytest.raises(cegrpo.UserError, match=message):
        own_code.try_out(config_with(tmp_path, key, code), GEOMETRY)


def test_a_presets_reward_does_not_replace_a_tasks_own_unseen():
    with pytest.raises(cegrpo.UserError, match="would discard the task's own reward"):
        own_code.try_out(cegrpo.load_config("grpo"), cegrpo.Task(reward=lambda response, problem: 5.0))
