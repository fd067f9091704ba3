"""Several calls of one sampler: what it keeps, what it reuses, and when it hands over."""

import gc
import math

import jax
import jax.numpy as jnp
import numpy as np

from cegrpo.sampling import programs
from cegrpo.sampling.config import SamplerConfig
from cegrpo.sampling.logits import SamplingParams
from cegrpo.sampling.sampler import Sampler
from cegrpo.types import Request

WARM = SamplingParams(40, temperature=0.7)


def sampler(world, kept_tokens=None):
    sizes = SamplerConfig(120, 40, slots=4, pages=64, chunk=3, prefill_tokens=128, kept_tokens=kept_tokens)
    return Sampler(world.policy, world.tokenizer, sizes, jnp.float32)


def responses(world, instance):
    groups = instance.sample([Request(trunk, 2, (i,), keep=True) for i, trunk in enumerate(world.trunks)], WARM)
    return [completion for group in groups for completion in group]


def forks_of(completions, shares):
    return [c.fork(int(share * (len(c.ids) - 1)), 2, (i,)) for i, c in enumerate(completions) for share in shares]


def test_a_sampler_frees_its_cache_as_soon_as_it_is_dropped(world):
    """The collector of cycles cannot see a device's memory, and may let many steps' caches pile up."""

    def pools():
        return sum(array.ndim == 5 for array in jax.live_arrays())

    gc.collect()
    gc.disable()
    try:
        before, instance = pools(), sampler(world)
        instance.sample(forks_of(responses(world, instance), (0.5,)), WARM)
        assert pools() == before + 2
        del instance
        assert pools() == before
    finally:
        gc.enable()


def test_forks_from_a_live_cache_equal_those_from_a_cold_one(world):
    instance = sampler(world)
    forks = forks_of(responses(world, instance), (0, 0.4, 1))
    prefilled = instance.scheduler.prefilled_tokens
    live, cold = instance.sample(forks, WARM), sampler(world).sample(forks, WARM)
    assert instance.scheduler.prefilled_tokens == prefilled
    for own, other in zip(np.ravel(live), np.ravel(cold), strict=True):
        np.testing.assert_array_equal(own.ids, other.ids)
        np.testing.assert_allclose(own.logprobs, other.logprobs, atol=1e-4)


def test_a_trunk_is_kept_once_and_what_does_not_fit_is_prefilled(world):
    trunk = world.trunks[0]
    pages = math.ceil((len(trunk) - 1) / 32) + 2
    for room, prefills in ((32 * pages, 1), (32 * pages - 1, 2)):
        instance = sampler(world, room)
        (group,) = instance.sample([Request(trunk, 2, max_new_tokens=3, keep=True)], WARM)
        instance.sample(forks_of(group, (0,)), WARM)
        assert instance.scheduler.prefilled_tokens == prefills * (len(trunk) - 1)


def test_later_calls_compile_nothing(world):
    instance = sampler(world)
    instance.sample(forks_of(responses(world, instance)[:1], (0.5,)), WARM)
    sizes = [program._cache_size() for program in (programs.prefill, programs.decode)]
    completions = responses(world, instance)
    for shares in ((0,), (0.1, 0.9, 1)):
        instance.sample(forks_of(completions[:2], shares), WARM)
    assert sizes == [program._cache_size() for program in (programs.prefill, programs.decode)]


def test_a_completion_is_handed_over_while_others_still_decode(world):
    requests = [Request(world.trunks[2], 2, (i,), limit) for i, limit in enumerate((2, 30, 3))]
    instance, handed = sampler(world), []
    groups = instance.sample(requests, WARM, on_end=lambda *ended: handed.append((instance.scheduler.done, *ended)))
    assert handed == [(i == 1, requests[i], branch, groups[i][branch]) for i in (0, 2, 1) for branch in range(2)]
