"""The scheduler against a cache on the host that holds token ids in place of keys and values."""

import numpy as np
import pytest

from cegrpo.sampling import inputs
from cegrpo.sampling.config import SamplerConfig
from cegrpo.sampling.kv_cache import NO_PAGE
from cegrpo.sampling.replica import Job
from cegrpo.sampling.scheduler import Chunk, Scheduler
from cegrpo.types import Trunk

REPLICAS = 2


def trunk_of(ids):
    ids = np.asarray(ids, np.int32)
    return Trunk(ids, np.arange(len(ids), dtype=np.int32)[:, None], np.zeros(0, np.int32), np.zeros((0, 1, 1)))


class Device:
    """Does to its cache what the two programs do, from the arrays that they are given, and draws at random."""

    def __init__(self, sizes, rng):
        self.sizes, self.rng, self.scheduler = sizes, rng, Scheduler(sizes, REPLICAS)
        self.cache = np.full((REPLICAS, sizes.pool_pages, sizes.page_tokens), -1)

    def run(self, jobs):
        self.scheduler.submit(jobs)
        ended = []
        while not self.scheduler.done:
            for prefill in self.scheduler.fill():
                for index, groups in enumerate(prefill.rows):
                    self.prefill(index, groups, prefill.length)
            self.assert_counts_match()
            parts = [self.decode(index) for index in range(REPLICAS)]
            assert any(part.counts.any() for part in parts)
            chunk = Chunk(*(np.concatenate(arrays, min(arrays[0].ndim - 1, 1)) for arrays in zip(*parts, strict=True)))
            ended += self.scheduler.advance(chunk)
        self.assert_counts_match()
        return ended

    def prefill(self, index, groups, length):
        row, pages = inputs.prefill_row(groups, length, self.sizes, trunk_of([0]))
        for ids, page in zip(row.ids.reshape(len(pages), -1), pages, strict=True):
            if page != NO_PAGE:
                assert len(self.holders(index)[page]) == 1
                self.cache[index, page] = ids

    def decode(self, index):
        sizes, cache, running = self.sizes, self.cache[index], self.scheduler.replicas[index].running
        table = inputs.page_table(running, sizes, self.scheduler.shape)
        slots, holders = inputs.slots_of(running, sizes, self.scheduler.shape, 1), self.holders(index)
        ids = self.rng.integers(0, 1000, (sizes.chunk, len(slots.live), sizes.queries), np.int32)
        counts, live = np.zeros(ids.shape[:2], np.int32), slots.live.copy()
        for slot, branch in enumerate(running):
            assert table.members[table.group[slot], table.member[slot]] == slot
            trunk = zip(table.trunk_pages[table.group[slot]], table.trunk_filled[table.group[slot]], strict=True)
            seen = [*(cache[page, :filled] for page, filled in trunk), cache[table.own_pages[slot]].ravel()]
            length, token = table.own_length[slot], slots.recent[slot, -1]
            seen = [*np.concatenate(seen[:-1]), *seen[-1][:length], token]
            assert seen == [*branch.job.trunk.ids, *branch.ids]
            assert slots.position[slot] == len(seen) - 1

            left = slots.limit[slot] - slots.generated[slot]
            for turn in range(sizes.chunk):
                counts[turn, slot] = min(self.rng.integers(1, sizes.queries + 1), left)
                for drawn in ids[turn, slot, : counts[turn, slot]]:
                    page = table.own_pages[slot, length // sizes.page_tokens]
                    assert holders[page] == [branch]
                    cache[page, length % sizes.page_tokens], length, token = token, length + 1, drawn
                left -= counts[turn, slot]
                if not left or self.rng.random() < 0.01:
                    live[slot] = False
                    break
        return Chunk(ids, ids / 1000, ids / 1000, counts, live)

    def holders(self, index):
        replica, holders = self.scheduler.replicas[index], {}
        branches = [*replica.running, *replica.waiting]
        held = [(branch, branch.pages) for branch in branches] + [
            (None, [p.number for p in pages]) for pages in replica.kept.values()
        ]
        held += [(group, [page.number for page in group.pages or []]) for group in {b.group for b in branches}]
        for holder, pages in held:
            for page in pages:
                holders.setdefault(page, []).append(holder)
        return holders

    def assert_counts_match(self):
        for index, replica in enumerate(self.scheduler.replicas):
            assert replica.pool.used == len(self.holders(index))


@pytest.mark.parametrize("seed", range(40))
def test_no_page_leaks_or_is_written_while_shared_and_every_branch_sees_its_own_tokens(seed):
    rng = np.random.default_rng(seed)
    sizes = SamplerConfig(
        prompt_tokens=100,
        response_tokens=200,
        slots=int(rng.integers(1, 9)),
        pages=[1, 14, 25, None][seed % 4],
        chunk=int(rng.integers(1, 12)),
        prefill_tokens=int(rng.choice([1, 256])),
        kept_tokens=[None, None, 200][seed % 3],
        draft_tokens=int(rng.integers(0, 4)),
    )
    device = Device(sizes, rng)
    trunks = [(trunk_of(rng.integers(0, 1000, rng.integers(1, 101))), None, 200) for _ in range(6)]
    for call in range(5):  # Forks of forks.
        jobs = [
            Job((call, i), (0, 1), trunk, int(rng.integers(1, 5)), room, keep=call < 4, parent=parent)
            for i, (trunk, parent, room) in enumerate(trunks)
        ]
        ended = device.run(jobs)
        assert sorted((b.job.name, b.number) for b in ended) == [(j.name, n) for j in jobs for n in range(j.branches)]
        assert all(len(np.concatenate(b.logprobs)) == len(b.ids) <= b.job.limit for b in ended)
        cuts = [(branch, int(rng.integers(len(branch.ids)))) for branch in rng.choice(ended, 4)]
        trunks = [(b.job.trunk.extend(b.ids[:at]), (b.job.name, b.number), b.job.limit - at) for b, at in cuts]


def test_a_fork_shares_its_parents_pages_on_its_parents_replica():
    device = Device(SamplerConfig(100, 200, slots=4), np.random.default_rng(0))
    ended = device.run([Job(name, (0, 1), trunk_of(range(70)), 2, 40, keep=True) for name in "ab"])
    used = [replica.pool.used for replica in device.scheduler.replicas]
    assert sum(used) == 2 * 3 + sum(-(-(len(branch.ids) - 1) // 32) for branch in ended)  # Each trunk's 3 pages once.
    device.run(
        [
            Job(i, (0, 1), b.job.trunk.extend(b.ids[:-1]), 3, 5, parent=(b.job.name, b.number))
            for i, b in enumerate(ended)
        ]
    )
    assert device.scheduler.prefilled_tokens == 2 * 69
    assert [replica.pool.used for replica in device.scheduler.replicas] == used


def test_a_job_runs_only_where_its_host_has_a_device_and_the_work_is_shared():
    scheduler = Scheduler(SamplerConfig(100, 200), 4)
    scheduler.submit([Job(i, (0, 1) if i < 4 else (2, 3), trunk_of(range(9)), 2, 50) for i in range(6)])
    assert [sorted({b.job.name for b in replica.waiting}) for replica in scheduler.replicas] == [
        [0, 2],
        [1, 3],
        [4],
        [5],
    ]


def test_a_chunk_ends_early_only_if_branches_wait():
    for branches, threshold in ((16, 0), (17, 14)):
        scheduler = Scheduler(SamplerConfig(100, 200, slots=16), 1)
        scheduler.submit([Job(0, (0,), trunk_of(range(9)), branches, 50)])
        scheduler.fill()
        assert scheduler.refill_threshold == threshold


def test_the_last_branches_of_a_call_decode_in_fewer_slots():
    device, shapes = Device(SamplerConfig(100, 200, slots=64, chunk=4), np.random.default_rng(0)), []
    decode = device.decode
    device.decode = lambda index: shapes.append(device.scheduler.shape) or decode(index)
    device.run([Job(i, (0, 1), trunk_of(range(9)), 4, 5 * i + 1) for i in range(40)])
    assert list(dict.fromkeys(shapes)) == [(64, 32, 4), (16, 16, 4)]
