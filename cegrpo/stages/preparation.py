"""What comes before any stage: its rows are read, tried and counted, and compared with what the run has used."""

from collections.abc import Sequence

from cegrpo.rollout.rollout import Environment
from cegrpo.runtime import multihost
from cegrpo.runtime.errors import DataError
from cegrpo.runtime.workdir import Workdir
from cegrpo.stages import (
    inputs,
    opening,
    prefix_pool,
    progress,
    row_counts,
    settings,
    sft,
    splits,
)
from cegrpo.stages.setup import Setup
from cegrpo.stages.splits import Split
from cegrpo.types import Problem


def prepare(
    setup: Setup, workdir: Workdir, env: Environment, names: Sequence[str], training: bool = False
) -> dict[str, Split]:
    """Reads and tries the named splits, and only then writes to the folder, so that bad input leaves no trace.

    For `training`, it first refuses if anything has changed that the stages so far rest on.
    """
    config, record, begun = setup.config, inputs.Record.read(workdir), progress.begun(workdir)
    names = [name for name in names if name != "validation" or config.data.validation]
    if "sft" in names or "rl" in names:
        settings.optimizer_of(config)
    now = inputs.current(setup, names)
    if training:
        others = [f"data.{name}" for name in splits.SPLITS if name not in names]
        now |= multihost.broadcast(lambda: record.rests_on(config, others), "comparing the inputs", patient=True)
        record.refuse_changes(config, now)

    loaded = {name: _load(setup, workdir, env, record, now, name) for name in names}
    data = {name: split for name, (split, _) in loaded.items()}
    if "rl" in names and training and "rl" not in begun and not record.from_release:
        prefix_pool.require_enough(config, len(data["rl"].problems))

    opening.create(setup, workdir)
    # Training has been told to go on with what changed. Anything else leaves the record of that as it was.
    changed = record.changed(now)
    kept = {key: digest for key, digest in now.items() if training or key not in changed}
    _store(workdir, loaded, kept, accepted=record.changed(kept))
    record.write(config, workdir, kept)
    return data


def _load(
    setup: Setup, workdir: Workdir, env: Environment, record: inputs.Record, now: inputs.Digests, name: str
) -> tuple[Split, row_counts.Trial]:
    """Rows that a stage has begun on keep their verdicts, and are not tried again."""
    config, key = setup.config, f"data.{name}"
    same_rows = row_counts.stored_digest(workdir, name) in (None, now[key]) and key not in record.changed(now)
    goes_on = same_rows and record.binds(key)
    before = row_counts.left_out_before(workdir, name) if name == "sft" and goes_on else None
    split = splits.load(config.data, name, env.scorer, before, row_counts.numbered_ids(workdir, name, now[key]))
    multihost.assert_equal(len(split.problems), f"the number of usable problems in {key}")
    trial = row_counts.Trial() if goes_on else _try_rows(setup, env, name, split)
    row_counts.report(name, split, trial, 1 if goes_on else config.data.max_skipped_share)
    return split, trial


def _store(
    workdir: Workdir, loaded: dict[str, tuple[Split, row_counts.Trial]], now: inputs.Digests, accepted: Sequence[str]
) -> None:
    if "data.rl" in accepted:
        prefix_pool.discard(workdir)
    for name in splits.SPLITS:
        key = f"data.{name}"
        if key in accepted:
            row_counts.disown(workdir, name)
        if name in loaded and key in now:
            split, trial = loaded[name]
            row_counts.store(workdir, name, split, now[key], trial)
    row_counts.count_repeats(workdir)


def _try_rows(setup: Setup, env: Environment, name: str, split: Split) -> row_counts.Trial:
    def fault(problem: Problem) -> str | None:
        try:
            prompt = env.encoder.prompt(problem)
        except DataError as error:
            return str(error)
        if name != "sft":
            return None
        length = len(prompt.ids) + len(env.tokenizer.encode_response(problem.trace or ""))
        return sft.too_long(length, max(setup.config.train.row_lengths))

    return row_counts.try_rows(split.problems, fault)
