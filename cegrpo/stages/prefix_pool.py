"""The prompts of each RL step: the problems, mixed with a pool of prefixes that is frozen or harvested afresh."""

import logging
from collections.abc import Sequence

from ml_collections import ConfigDict

from cegrpo.credit import prefixes
from cegrpo.credit.methods import online_prompts
from cegrpo.rollout.rollout import Environment
from cegrpo.runtime.errors import UserError
from cegrpo.runtime.workdir import Workdir
from cegrpo.stages import progress, settings
from cegrpo.stages.harvest import harvest
from cegrpo.stages.loop import Batches
from cegrpo.stages.prompt_mix import PromptMix, mix
from cegrpo.types import Problem
from flaxvlm.model import LanguageModel

log = logging.getLogger(__name__)


class PrefixPool:
    """Empty for a method that uses none. Each fresh pool is stored, so that a run resumes with the one that it had.

    Attributes:
        batches: Of prompts, with the present pool's prefixes.
    """

    def __init__(self, config: ConfigDict, workdir: Workdir, env: Environment, problems: Sequence[Problem]) -> None:
        self._config, self._workdir, self._env, self._problems = config, workdir, env, problems
        self._method = settings.method_of(config)
        self._first_pool = self._read(progress.PREFIX_FILE) if self._method.uses_pool else []
        self._harvested_after = 0
        share = config.rl.prefix_share if self._first_pool else 0
        self._prompts = mix(problems, self._first_pool, share, config.rl.max_prefix_repeats)
        self.batches = self._batches_of(self._prompts)

    def refresh(self, step: int, policy: LanguageModel) -> int:
        """Brings in the pool that is due for a step which `policy` is about to take. Gives the tokens spent on it."""
        rl = self._config.rl
        due = (step - 1) // rl.refresh_every * rl.refresh_every
        if rl.prefixes != "refresh" or not self._first_pool or due == self._harvested_after:
            return 0
        name, tokens = f"prefixes/{due:06}.json", 0
        if step == due + 1:
            pool, account = harvest(self._config, self._env, policy, self._problems, due)
            self._workdir.write_text(name, prefixes.dumps(pool))
            tokens = account["tokens"]
        else:
            pool = self._read(name)
        if not pool:
            log.warning("The harvest after step %d gave no prefix, so the first pool stands in", due)
        self.batches, self._harvested_after = self._batches_of(self._prompts.refreshed(pool or self._first_pool)), due
        return tokens

    def _read(self, name: str) -> list[prefixes.Prefix]:
        text = progress.read_text(self._workdir, name)
        if text is None:
            raise UserError(f"{self._workdir.path / name} is gone, and RL cannot resume without it")
        return prefixes.loads(text)

    def _batches_of(self, prompts: PromptMix) -> Batches:
        config = self._config

        def tokens_left(index: int) -> int:
            return config.response.max_tokens - prompts.prefix_length(index)

        size = online_prompts(config.rl.batch_size, self._method.online_share)
        return Batches.of(prompts, config.rl, settings.rollout_seed(config), tokens_left, size)
