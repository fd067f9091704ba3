"""Keeps a command going on its slices until it ends: through preemptions, and a bounded number of failures."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass

import job
import slices

STOPPED = 143
MAX_TOOL_ERRORS = 60
# A worker whose peer has died cannot finish a save, so it is not given long.
PEER_SECONDS = 120.0


def is_final(status: int | None) -> bool:
    """Whether a retry would fail again. 75 asks for one, and from 128 on a signal ended the command."""
    return status is not None and status not in (0, 75) and status < 128


@dataclass
class Watch:
    tpu: slices.Slices
    request: slices.Request
    upload: slices.Upload
    task: job.Job
    retries: int

    attempt: str | None = None  # On the present slices.
    begun: bool = False
    requested: bool = False
    failing: bool = False
    failures: int = 0

    def run(self) -> int:
        """Returns 0 when the command is done, STOPPED if the user stopped it, or else its status."""
        errors = 0
        while True:
            try:
                status = self._step()
                if status is not None:
                    return status
                errors = 0
            except job.ToolError as error:
                errors += 1
                if errors >= self._patience():
                    raise
                job.say(f"{error}\nTrying again")
            time.sleep(slices.POLL_SECONDS)

    def _patience(self) -> int:
        """How many errors in a row to bear. Before the command has run, an error is likely a mistake, so few."""
        if self.begun:
            return MAX_TOOL_ERRORS
        if not self.requested:
            return 1
        try:
            return 3 if self.tpu.resource().state == "ACTIVE" else MAX_TOOL_ERRORS
        except job.ToolError:  # This machine is offline, and the slice must not come up unwatched.
            return MAX_TOOL_ERRORS

    def _step(self) -> int | None:
        if not self.requested:
            self.tpu.request(self.request)
            self.requested = True
        found = self.tpu.wait()
        if found.state == "ACTIVE":
            return self._tend(self.tpu.reports())
        if found.state in ("ABSENT", "DELETING") or (found.by_user and found.state != "FAILED"):
            job.say(f"{self.tpu.name} was deleted")
            return STOPPED
        self.attempt, self.requested, self.failing = None, False, False
        if found.state == "FAILED":
            raise job.ToolError(f"{self.tpu.name} is FAILED: {found.error}")
        job.say(f"{self.tpu.name} was preempted: asking for it again")
        return None

    def _tend(self, reports: Sequence[slices.Report]) -> int | None:
        running = [report for report in reports if report.running]
        if self.attempt is None and not running:
            self.tpu.install(self.upload)
            self.attempt, self.begun = self.tpu.start(self.task), True
            job.say(f"Started on {len(reports)} workers")
            return None
        if running and self.attempt != running[0].attempt:
            if tuple(running[0].arguments) != self.task.arguments:
                raise ValueError(f"another command is running on {self.tpu.name}: stop it first")
            self.attempt, self.begun, self.failing = running[0].attempt, True, False
            job.say("The command is running already: watching it")
        ours = [report for report in reports if report.attempt == self.attempt]
        if any(report.stopped for report in ours):
            return None if running else STOPPED
        if sum(report.running or report.status == 0 for report in ours) == len(reports):
            return None if running else 0
        if running or not self.failing:
            # Judge it only at the next poll: if this is the start of a preemption, that will show by then.
            self.failing = True
            self.tpu.stop(PEER_SECONDS, kill=True, for_good=False)
            return None
        return self._judge(ours, lost=len(ours) < len(reports) or any(report.status is None for report in ours))

    def _judge(self, reports: Sequence[slices.Report], lost: bool) -> int | None:
        """Gives up on an attempt that has failed, or clears the way for the next. A lost worker excuses its peers."""
        job.say("\n".join(str(report) for report in reports if report.status != 0))
        final = [report.status for report in reports if is_final(report.status) and not lost]
        if final or self.failures >= self.retries:
            job.say("A retry would not mend this." if final else f"Giving up after {self.failures} retries.")
            self.tpu.logs("all", 20, follow=False)
            return final[0] if final else 75
        self.attempt, self.failing, self.failures = None, False, self.failures + 1
        job.say(f"Retry {self.failures} of {self.retries}")
        return None
