"""The prompts of each RL step: the problems, mixed with a pool of prefixes that is frozen or harvested afresh."""

import logging
from collections.abc import Sequence

from ml_collections import ConfigDict

from cegrpo import hosts
from cegrpo.credit import methods, prefixes
from cegrpo.data.problem import Problem
from cegrpo.rollouts import Rollouts
from cegrpo.run_folder import RunFolder
from cegrpo.training.harvest import harvest, rollout_seed
from cegrpo.training.loop import Plan
from flaxvlm.model import LanguageModel

log = logging.getLogger(__name__)


class Planner:
    """Each fresh pool is stored, so that a run resumes with the one that it had."""

    def __init__(
        self,
        config: ConfigDict,
        folder: RunFolder,
        rollouts: Rollouts,
        problems: Sequence[Problem],
        pool: list[prefixes.Prefix],
    ) -> None:
        self._config, self._folder, self._rollouts, self._problems = config, folder, rollouts, problems
        self._first_pool, self._harvested_after = pool, 0
        self._starts = prefixes.mix(problems, pool, config.rl.prefix_share * bool(pool), config.rl.max_prefix_repeats)
        self.plan = self._plan(self._starts)

    def at(self, step: int, policy: LanguageModel) -> tuple[Plan, int]:
        """The plan for a step that `policy` is about to take, and the tokens just spent on it."""
        rl, tokens = self._config.rl, 0
        due = (step - 1) // rl.refresh_every * rl.refresh_every
        if rl.prefixes == "refresh" and self._first_pool and due != self._harvested_after:
            name = f"prefixes/{due:06}.json"
            if step == due + 1:
                pool, account = harvest(self._config, self._rollouts, policy, self._problems, due)
                self._folder.write_text(name, prefixes.dumps(pool))
                tokens = account["tokens"]
            elif text := hosts.from_leader(lambda: self._folder.read_text(name), f"reading {name}"):
                pool = prefixes.loads(text)
            else:
                raise FileNotFoundError(f"{self._folder.path / name} is gone, and RL cannot resume without it")
            if not pool:
                log.warning("The harvest after step %d gave no prefix, so the first pool stands in", due)
            self.plan, self._harvested_after = self._plan(self._starts.refreshed(pool or self._first_pool)), due
        return self.plan, tokens

    def _plan(self, starts: prefixes.Starts) -> Plan:
        rl, room = self._config.rl, self._config.response.max_tokens

        def cost(row: int) -> int:
            return room - starts.prefix_length(row)

        return Plan.of(starts, rl, rollout_seed(self._config), cost, size=methods.prompts(rl, rl.batch_size))
