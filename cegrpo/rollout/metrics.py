"""What is logged of sampled groups."""

import collections
from collections.abc import Sequence

import numpy as np

from cegrpo.rollout.rollout import Rollout
from cegrpo.types import BUILT_IN_TERMS, Group


def reward_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Means over all responses, or for a term of the user's over those that have it."""
    scores = [score for group in groups for score in group.scores]
    completions = [completion for group in groups for completion in group.completions]
    if not scores:
        return {}
    terms = collections.defaultdict(list, {name: [getattr(score, name) for score in scores] for name in BUILT_IN_TERMS})
    terms["correct"] = [score.accurate for score in scores]  # As a test counts it.
    for group in groups:
        for own in group.reward_terms:
            for name, value in own.items():
                terms[name].append(value)
    return {
        "reward": float(np.mean([reward for group in groups for reward in group.rewards])),
        **{f"reward/{name}": float(np.mean(values)) for name, values in terms.items()},
        "truncated": float(np.mean([completion.truncated for completion in completions])),
        "entropy": float(np.concatenate([completion.entropies for completion in completions]).mean()),
        "responses": len(completions),
        "tokens/generated": sum(len(completion.ids) for completion in completions),
    }


def step_metrics(rollout: Rollout, credited: Sequence[Group], prompts: int) -> dict[str, float]:
    """Rewards are those of the step's own `prompts`, without forks or replacements. Tokens count all."""
    first_call = rollout.history[0] if rollout.history else []
    ties = collections.defaultdict(list)
    for group in credited:
        ties["tied"].append(group.tied)
        ties[f"tied/{group.prompt.kind}"].append(group.tied)
    rewards, scheduler = reward_metrics(first_call), rollout.sampler.scheduler
    if unaided := [score.accurate for group in first_call if not group.prompt.prefix for score in group.scores]:
        rewards["accuracy"] = float(np.mean(unaided))  # No prefix has a part in it, so it means the same in any method.
    return {
        **rewards,
        "tokens/generated": scheduler.tokens,
        **{name: float(np.mean(tied)) for name, tied in ties.items()},
        **{f"seconds/{phase}": seconds for phase, seconds in rollout.seconds.items()},
        "speed/sample_tokens_per_second": scheduler.tokens / rollout.seconds["sample"],
        "speed/tokens_per_pass": scheduler.tokens / max(scheduler.branch_passes, 1),
        "skipped": prompts - len(first_call),
    }
