"""Decides, for one replica, which branches decode next and which pages they hold. It touches no device."""

import collections
import dataclasses
from collections.abc import Hashable

import numpy as np
from jaxtyping import Int

from cegrpo.sampling.config import SamplerConfig
from cegrpo.sampling.pages import Page, PagePool, filled_with, first_tokens, numbers_of
from cegrpo.types import Trunk

BranchName = tuple[Hashable, int]  # A job's name, and the branch's number in it.


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """A request, as all hosts know it. Its trunk has no features: those stay with the host that asked.

    Attributes:
        name: Unique among a sampler's jobs.
        replicas: Those in which that host has a device.
        limit: The most tokens of a branch.
        parent: The kept branch that it forks.
    """

    name: Hashable
    replicas: tuple[int, ...]
    trunk: Trunk
    branches: int
    limit: int
    seed: tuple[int, ...] = ()
    keep: bool = False
    parent: BranchName | None = None


@dataclasses.dataclass(eq=False)
class BranchState:
    """What a branch has drawn so far. `cached` counts the tokens in its own `pages`, and its trunk has the rest."""

    group: "GroupState"
    number: int
    key: np.ndarray
    ids: Int[np.ndarray, " generated"] = dataclasses.field(default_factory=lambda: np.zeros(0, np.int32))
    logprobs: list[np.ndarray] = dataclasses.field(default_factory=list)
    entropies: list[np.ndarray] = dataclasses.field(default_factory=list)
    pages: list[int] = dataclasses.field(default_factory=list)
    cached: int = 0

    @property
    def job(self) -> Job:
        return self.group.job


@dataclasses.dataclass(eq=False)
class GroupState:
    """A trunk that branches share. `pages` hold all but its last token, and are None while it is not in the cache."""

    job: Job
    trunk: Trunk
    pages: list[Page] | None = None
    unfinished: int = 0


class Replica:
    """Starts branches in order, each as soon as it has a slot and pages.

    When pages run short, it first forgets kept branches, then the trunks that nothing is reading, and at last puts the
    newest running branch back in the queue, to be prefilled with what it has drawn. The oldest always goes on.

    Attributes:
        running: The branch in each slot, oldest first.
        kept: The pages of finished branches, from the start of their trunks, for forks to share.
    """

    def __init__(self, sizes: SamplerConfig) -> None:
        self._sizes = sizes
        self.pool = PagePool(sizes.pool_pages)
        self.waiting: collections.deque[BranchState] = collections.deque()
        self.running: list[BranchState] = []
        self.kept: dict[BranchName, list[Page]] = {}
        self._cached: list[GroupState] = []  # The groups whose trunks are in the cache.

    def submit(self, job: Job) -> None:
        group = GroupState(job, job.trunk, unfinished=job.branches)
        for number in range(job.branches):
            key = np.random.SeedSequence(job.seed, spawn_key=(number,)).generate_state(2)
            self.waiting.append(BranchState(group, number, key))

    def fill(self, most_groups: int) -> list[GroupState]:
        """Gives the slots their branches and pages for the next chunk. Returns the groups to prefill before it."""
        self._grow_running()
        to_prefill, groups = [], {branch.group for branch in self.running}
        while self.waiting and len(self.running) < self._sizes.slots:
            branch = self.waiting[0]
            group = branch.group
            if group not in groups and len(groups) == most_groups:
                break
            if group.pages is None:
                self._share_parent(group)
            # A page stays free for each running branch, or a newcomer would often be put back at once.
            wanted = self._pages_short(branch) + len(self.running)
            trunk_pages = self._sizes.pages_for(len(group.trunk) - 1)
            if not self._make_room(wanted + (trunk_pages if group.pages is None else 0), sparing=group):
                if self.running:
                    break
                self._release_trunk(group)  # A fork's partly filled pages are in the way. A prefill packs them.
                continue
            if group.pages is None:
                pages = self.pool.take(trunk_pages)
                self._hold_trunk(group, filled_with(pages, len(group.trunk) - 1, self._sizes.page_tokens))
                to_prefill.append(group)
            branch.pages = self.pool.take(self._pages_short(branch))
            self.running.append(self.waiting.popleft())
            groups.add(group)
        return to_prefill

    def finish(self, branch: BranchState) -> None:
        if branch.job.keep:
            self._keep(branch)
        self._leave_slot(branch)

    def _grow_running(self) -> None:
        index = 0
        while index < len(self.running):
            branch = self.running[index]
            if self._make_room(short := self._pages_short(branch)):
                branch.pages += self.pool.take(short)
                index += 1
            else:
                self._put_back(self.running[-1])

    def _pages_short(self, branch: BranchState) -> int:
        """The further pages that a branch can fill in one chunk."""
        sizes = self._sizes
        growth = min(sizes.chunk * sizes.queries, branch.job.limit - len(branch.ids))
        return sizes.pages_for(branch.cached + growth) - len(branch.pages)

    def _make_room(self, pages: int, sparing: GroupState | None = None) -> bool:
        """Whether so many pages are free, once what no running branch needs has been given up as far as it takes."""
        while self.pool.free < pages and self.kept:
            self.pool.release(numbers_of(self.kept.pop(next(iter(self.kept)))))
        if self.pool.free < pages:
            in_use = {sparing, *(branch.group for branch in self.running)}
            for group in [group for group in self._cached if group not in in_use]:
                self._release_trunk(group)
        return self.pool.free >= pages

    def _put_back(self, branch: BranchState) -> None:
        self._leave_slot(branch)
        branch.group = GroupState(branch.job, branch.job.trunk.extend(branch.ids), unfinished=1)
        self.waiting.appendleft(branch)

    def _leave_slot(self, branch: BranchState) -> None:
        self.running.remove(branch)
        self.pool.release(branch.pages)
        branch.pages, branch.cached = [], 0
        branch.group.unfinished -= 1
        if not branch.group.unfinished:
            self._release_trunk(branch.group)

    def _keep(self, branch: BranchState) -> None:
        """As far as the latest fork needs, which is not the input of the last draw."""
        sizes = self._sizes
        assert branch.group.pages is not None
        pages = branch.group.pages + filled_with(branch.pages, branch.cached - 1, sizes.page_tokens)
        if sizes.kept_tokens is not None:
            held = {page.number for each in (pages, *self.kept.values()) for page in each}
            if len(held) > sizes.kept_tokens // sizes.page_tokens:
                return
        self.pool.share(numbers_of(pages))
        self.kept[branch.job.name, branch.number] = pages

    def _share_parent(self, group: GroupState) -> None:
        """Takes a fork's trunk from its parent's pages, if those are still there."""
        if group.job.parent in self.kept and group.trunk is group.job.trunk:
            pages = first_tokens(self.kept[group.job.parent], len(group.trunk) - 1)
            if len(pages) <= self._sizes.trunk_pages:
                self.pool.share(numbers_of(pages))
                self._hold_trunk(group, pages)

    def _hold_trunk(self, group: GroupState, pages: list[Page]) -> None:
        group.pages = pages
        self._cached.append(group)

    def _release_trunk(self, group: GroupState) -> None:
        assert group.pages is not None
        self.pool.release(numbers_of(group.pages))
        group.pages = None
        self._cached.remove(group)
