"""Both readers of the cache against dense attention, on a pool in which every unfilled page is NaN."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from cegrpo.sampling.attention import paged_attention
from cegrpo.sampling.kv_cache import NO_PAGE, KVCache, PageTable, write_pages, write_tokens
from flaxvlm.sharding import make_mesh

PAGES, PAGE, KV_HEADS, HEADS, DIM = 40, 8, 2, 6, 16
# Group 1 is a fork of slot 4's branch, and shares its trunk and part of its pages. Group 2's only branch has ended.
# Group 3 has an empty trunk, and group 4 no branch. Page 0, which padding names, is unfilled.
TRUNKS = [
    [(7, 8), (3, 8), (9, 8), (21, 8), (22, 8), (23, 5)],
    [(7, 8), (3, 8), (9, 8), (21, 8), (22, 8), (23, 5), (11, 8), (12, 2)],
    [(30, 8)],
    [],
    [],
]
MEMBERS = [[4, 0, 2], [1, 5, -1], [3, -1, -1], [6, -1, -1], [-1, -1, -1]]
OWN = [([1, 2], 9), ([], 0), ([4, 31], 8), ([32], 3), ([11, 12, 13, 14, 15], 37), ([16], 1), ([], 0)]
LIVE = np.array([True, True, True, False, True, True, True])


def table_of():
    def padded(rows, width):
        return np.array([[*row, *[0] * (width - len(row))] for row in rows], np.int32)

    members = np.array(MEMBERS, np.int32)
    group, member = np.array([np.argwhere(members == slot)[0] for slot in range(len(OWN))], np.int32).T
    return PageTable(
        trunk_pages=padded([[page for page, _ in trunk] for trunk in TRUNKS], 9),
        trunk_filled=padded([[filled for _, filled in trunk] for trunk in TRUNKS], 9),
        members=members,
        group=group,
        member=member,
        own_pages=padded([pages for pages, _ in OWN], 5),
        own_length=np.array([length for _, length in OWN], np.int32),
    )


def context_of(slot):
    """The page and the offset of each token that a slot has seen."""
    trunk, (pages, length) = TRUNKS[table_of().group[slot]], OWN[slot]
    places = [(page, offset) for page, filled in trunk for offset in range(filled)]
    return places + [(pages[index // PAGE], index % PAGE) for index in range(length)]


def random_case(seed, queries, dtype):
    rng = np.random.default_rng(seed)
    pools = rng.normal(size=(2, 2, PAGES, KV_HEADS, PAGE, DIM))
    filled = {page for slot in np.flatnonzero(LIVE) for page, _ in context_of(slot)}
    pools[:, :, sorted(set(range(PAGES)) - filled)] = np.nan
    pools[:, 0] = np.nan  # The other layer.
    new = [rng.normal(size=(len(OWN), queries, heads, DIM)).astype(dtype) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    return KVCache(*pools.astype(dtype)), *new


def dense(cache, q, k, v, slot):
    places = context_of(slot)
    keys, values = (
        np.array([*(pool[1, page, :, offset] for page, offset in places), *new[slot]], float).repeat(3, 1)
        for pool, new in zip(cache, (k, v), strict=True)
    )
    scores = np.einsum("qhd,khd->hqk", q[slot].astype(float), keys) / np.sqrt(DIM)
    weights = np.exp(scores) * np.tri(q.shape[1], len(keys), len(places))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), values)


@pytest.mark.parametrize(
    ("reader", "queries", "dtype", "replicas"),
    [
        ("xla", 1, np.float32, 1),
        ("xla", 4, np.float32, 2),
        ("pallas", 1, np.float32, 1),
        ("pallas", 4, np.float32, 2),
        ("pallas", 3, jnp.bfloat16, 1),
        ("pallas, as a TPU", 4, np.float32, 1),
    ],
)
def test_it_equals_dense_attention_and_reads_no_unfilled_page(reader, queries, dtype, replicas):
    cases = [random_case(seed, queries, dtype) for seed in range(replicas)]
    cache = jax.tree.map(lambda *pools: np.concatenate(pools, 1), *(case[0] for case in cases))
    rest = jax.tree.map(lambda *rows: np.concatenate(rows), *((table_of(), LIVE, *case[1:]) for case in cases))

    @jax.jit
    def attend(cache, table, live, q, k, v):
        return paged_attention(cache, table, live, reader.partition(",")[0])(jnp.int32(1), q, k, v)

    mesh = make_mesh(replicas, 1, replicas, jax.devices()[: replicas**2])
    interpreter = pltpu.force_tpu_interpret_mode() if "TPU" in reader else contextlib.nullcontext()
    with jax.set_mesh(mesh), interpreter:
        out = np.asarray(attend(cache, *rest), float).reshape(replicas, len(OWN), queries, HEADS, DIM)
    assert np.isfinite(out).all()
    for own, case in zip(out, cases, strict=True):
        for slot in np.flatnonzero(LIVE):
            np.testing.assert_allclose(own[slot], dense(*case, slot), atol=1e-5 if dtype == np.float32 else 3e-2)


@pytest.mark.parametrize("reader", ["xla", "pallas"])
def test_a_replica_with_nothing_to_read_gives_finite_values(reader):
    cache, q, k, v = random_case(0, 1, np.float32)
    with jax.set_mesh(make_mesh(devices=jax.devices()[:1])):
        out = jax.jit(lambda *given: paged_attention(*given, reader)(jnp.int32(0), q, k, v))(
            cache, table_of(), np.zeros_like(LIVE)
        )
    np.testing.assert_allclose(out, v.repeat(3, 2), atol=1e-6)


def test_writes_reach_their_own_places_and_no_others():
    rng, table = np.random.default_rng(0), table_of()
    before = rng.normal(size=(2, 2, PAGES, KV_HEADS, PAGE, DIM)).astype(np.float32)
    row = rng.normal(size=(2, 2, 1, 3 * PAGE, KV_HEADS, DIM)).astype(np.float32)
    tokens = rng.normal(size=(2, 2, len(OWN), 4, KV_HEADS, DIM)).astype(np.float32)
    kept = np.arange(4) < np.array([[4], [0], [2], [0], [3], [1], [0]])

    expected = before.copy()
    for index, page in ((0, 35), (2, 33)):
        expected[:, :, page] = row[:, :, 0, index * PAGE : (index + 1) * PAGE].swapaxes(2, 3)
    for slot, query in np.argwhere(kept):
        column, offset = divmod(OWN[slot][1] + query, PAGE)
        expected[:, :, OWN[slot][0][column], :, offset] = tokens[:, :, slot, query]

    with jax.set_mesh(make_mesh(1, 1, 2, jax.devices()[:2])):
        cache = jax.jit(write_pages)(KVCache(*before), tuple(row), np.array([[35, NO_PAGE, 33]]))
        cache = jax.jit(write_tokens)(cache, tuple(tokens), table, kept)
    np.testing.assert_array_equal(cache, expected)
