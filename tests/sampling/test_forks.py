"""Several calls of one sampler: what it keeps, what it reuses, and when it hands over."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np

from cegrpo.sampling import programs
from cegrpo.sampling.cache import Cache
from cegrpo.sampling.requests import Request
from cegrpo.sampling.sampler import Capacity, Sampler
from cegrpo.sampling.tokens import Decoding

WARM = Decoding(40, temperature=0.7)


def sampler(world, kept_tokens=1024):
    capacity = Capacity(slots=4, chunk=8, prefill_tokens=128, kept_tokens=kept_tokens)
    return Sampler(world.policy, world.tokenizer, capacity, jnp.float32)


def responses(world, instance):
    groups = instance.sample([Request(trunk, 2, (i,), keep=True) for i, trunk in enumerate(world.trunks)], WARM)
    return [completion for group in groups for completion in group]


def forks_of(completions, shares):
    return [c.fork(int(share * (len(c.ids) - 1)), 2, (i,)) for i, c in enumerate(completions) for share in shares]


def test_a_splice_copies_its_run_and_nothing_else():
    rng = np.random.default_rng(0)
    target, source = (Cache(*rng.normal(size=(2, 2, 3, 1, size, 2)).astype(np.float32)) for size in (768, 352))
    ends = [(0, 0, 352), (416, 0, 352), (767, 351, 1), (760, 0, 8), (0, 340, 12), (5, 9, 0), (300, 50, 290)]
    for at, start, count in ends:
        expected = np.array(target)
        expected[:, :, 1, :, at : at + count] = np.array(source)[:, :, 2, :, start : start + count]
        spliced = programs.splice(jax.tree.map(jnp.array, target), source, np.array([1, at, 2, start, count]))
        np.testing.assert_array_equal(spliced, expected)


def test_a_sampler_frees_its_caches_as_soon_as_it_is_dropped(world):
    """The collector of cycles cannot see a device's memory, and may let many steps' caches pile up."""
    gc.disable()
    try:
        instance = sampler(world)
        completions = responses(world, instance)
        instance.sample(forks_of(completions, (0.5,)), WARM)
        caches = [instance._kept._cache, *(cache for _, cache in instance._caches.values())]
        arrays = [weakref.ref(array) for array in jax.tree.leaves(caches)]
        del instance, caches
        assert [array() is None for array in arrays] == [True] * 6
    finally:
        gc.enable()


def test_while_it_decodes_it_holds_each_trunk_once_and_a_suffix_for_each_slot(world):
    capacity = Capacity(slots=6, chunk=8, prefill_tokens=128, prompt_tokens=96, refills=False)
    instance, held = Sampler(world.policy, world.tokenizer, capacity, jnp.float32), set()
    before = jax.live_arrays()

    def watch(_):
        new = [array for array in jax.live_arrays() if array.ndim == 5 and not any(array is old for old in before)]
        held.add(sum(array.shape[1] * array.shape[3] for array in new))

    instance.sample([Request(trunk, 2, (i,)) for i, trunk in enumerate(world.trunks[:3])], Decoding(32, 0.7), watch)
    assert held == {2 * (3 * 96 + 6 * 32)}  # Keys and values.


def test_forks_from_a_live_cache_equal_those_from_a_cold_one(world):
    instance = sampler(world)
    forks = forks_of(responses(world, instance), (0, 0.4, 1))
    prefilled, live, cold = instance.prefilled_tokens, instance.sample(forks, WARM), sampler(world).sample(forks, WARM)
    assert instance.prefilled_tokens == prefilled
    for own, other in zip(np.ravel(live), np.ravel(cold), strict=True):
        np.testing.assert_array_equal(own.ids, other.ids)
        np.testing.assert_allclose(own.logprobs, other.logprobs, atol=1e-4)


def test_a_trunk_is_kept_once_and_what_does_not_fit_is_prefilled(world):
    trunk = world.trunks[0]
    for room, prefills in ((len(trunk) - 1 + 2 * 3, 1), (len(trunk) - 2 + 2 * 3, 2)):
        instance = sampler(world, room)
        (group,) = instance.sample([Request(trunk, 2, max_new_tokens=3, keep=True)], WARM)
        instance.sample(forks_of(group, (0,)), WARM)
        assert instance.prefilled_tokens == prefills * (len(trunk) - 1)


def test_later_calls_compile_nothing_allocate_no_cache_and_transfer_nothing_unseen(world, monkeypatch):
    instance = sampler(world)
    instance.sample(forks_of(responses(world, instance)[:1], (0.5,)), WARM)
    jitted = (programs.prefill, programs.insert, programs.splice, programs.decode)
    sizes = [program._cache_size() for program in jitted]
    monkeypatch.delattr(programs, "empty_cache")
    with jax.transfer_guard("disallow"):
        completions = responses(world, instance)
        for shares in ((0,), (0.1, 0.9, 1)):
            instance.sample(forks_of(completions, shares), WARM)
    assert sizes == [program._cache_size() for program in jitted]


def test_a_completion_is_handed_over_during_the_next_chunk_and_its_slot_is_refilled_at_once(world, monkeypatch):
    requests = [Request(world.trunks[2], 2, (i,), limit) for i, limit in enumerate((2, 7, 3))]
    chunks, handed, decode = [], [], programs.decode

    def spy(*arguments):
        out = decode(*arguments)
        chunks.append(np.asarray(out[1].generated).tolist())
        return out

    monkeypatch.setattr(programs, "decode", spy)
    groups = sampler(world).sample(requests, WARM, on_end=lambda *ended: handed.append((len(chunks), *ended)))
    assert chunks == [[2, 2, 2, 2], [3, 3, 7, 7]]  # The first stops early, as branches wait. The second has no need to.
    assert handed == [(2, requests[i], branch, groups[i][branch]) for i in range(3) for branch in range(2)]
