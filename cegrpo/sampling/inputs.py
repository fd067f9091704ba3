"""Writes what the scheduler decided for a replica as the arrays that the programs take."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from cegrpo.sampling.config import DecodeShape, SamplerConfig
from cegrpo.sampling.drafts import NO_TOKEN
from cegrpo.sampling.kv_cache import NO_PAGE, PageTable
from cegrpo.sampling.pages import numbers_of
from cegrpo.sampling.programs import Slots
from cegrpo.sampling.replica import BranchState, GroupState
from cegrpo.sampling.rows import empty_row, write_ids
from cegrpo.types import Trunk
from flaxvlm.model import Inputs


def prefill_row(
    groups: Sequence[GroupState], length: int, sizes: SamplerConfig, like: Trunk
) -> tuple[Inputs, Int[np.ndarray, " row_pages"]]:
    """The trunks, each from the start of a page and with their images' slots in order, and where each page goes."""
    row, pages = empty_row(length, 0, like), np.full(length // sizes.page_tokens, NO_PAGE, np.int32)
    page = slot = 0
    for group in groups:
        assert group.pages is not None
        write_ids(row, group.trunk, page * sizes.page_tokens, slot)
        pages[page : page + len(group.pages)] = numbers_of(group.pages)
        page, slot = page + len(group.pages), slot + len(group.trunk.image_at)
    return row._replace(features=None), pages


def page_table(running: Sequence[BranchState], sizes: SamplerConfig, shape: DecodeShape) -> PageTable:
    groups, slots = shape.groups, shape.slots
    table = PageTable(
        trunk_pages=_zeros(groups, sizes.trunk_pages),
        trunk_filled=_zeros(groups, sizes.trunk_pages),
        members=np.full((groups, shape.members), -1, np.int32),
        group=_zeros(slots),
        member=_zeros(slots),
        own_pages=_zeros(slots, sizes.pages_for(sizes.response_tokens)),
        own_length=_zeros(slots),
    )
    members: dict[GroupState, list[int]] = {}
    for slot, branch in enumerate(running):
        members.setdefault(branch.group, []).append(slot)
        table.own_pages[slot, : len(branch.pages)] = branch.pages
        table.own_length[slot] = branch.cached
    for index, (group, own) in enumerate(members.items()):
        pages = group.pages or []
        table.trunk_pages[index, : len(pages)] = numbers_of(pages)
        table.trunk_filled[index, : len(pages)] = [page.filled for page in pages]
        table.members[index, : len(own)] = own
        table.group[own], table.member[own] = index, range(len(own))
    return table


def slots_of(running: Sequence[BranchState], sizes: SamplerConfig, shape: DecodeShape, axes: int) -> Slots:
    """`axes` is the number of a position's coordinates."""
    count, window = shape.slots, sizes.recent_tokens
    slots = Slots(
        recent=np.full((count, window), NO_TOKEN, np.int32),
        position=_zeros(count, axes),
        generated=_zeros(count),
        limit=_zeros(count),
        live=np.arange(count) < len(running),
        key=np.zeros((count, 2), np.uint32),
    )
    for slot, branch in enumerate(running):
        trunk = branch.job.trunk
        recent = np.concatenate([trunk.ids[-window:], branch.ids[-window:]])[-window:]
        slots.recent[slot, -len(recent) :] = recent
        slots.position[slot] = trunk.positions[-1] + len(branch.ids)
        slots.generated[slot], slots.limit[slot], slots.key[slot] = len(branch.ids), branch.job.limit, branch.key
    return slots


def _zeros(*shape: int) -> np.ndarray:
    return np.zeros(shape, np.int32)
