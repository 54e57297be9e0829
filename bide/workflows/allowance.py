"""The limits that an agent sets on one run."""

from temporalio import workflow

from bide.core.errors import LimitExceededError, revive
from bide.core.journal import Journal
from bide.core.protocol import Pinned, Resumed


class Allowance:
    def __init__(self, journal: Journal, pinned: Pinned, resumed: Resumed | None) -> None:
        self.free_iterations = resumed.free_iterations if resumed else 0
        self.free_tokens = resumed.free_tokens if resumed else 0
        self._journal, self._pinned = journal, pinned
        parent = journal.start.parent
        budgets = [each for each in (pinned.token_budget, parent.budget if parent else None) if each is not None]
        self.budget = min(budgets, default=None)

    def tokens_left(self, spent: int) -> int | None:
        return None if self.budget is None else self.budget + self.free_tokens - spent

    def check_tokens(self, spent: int) -> None:
        if (left := self.tokens_left(spent)) is not None and left <= 0:
            raise LimitExceededError(
                f"{self._who} has used {spent} tokens, and its token_budget is {self.budget}. "
                "Raise token_budget, or retry the run to allow as much again."
            )

    def check(self, spent: int) -> None:
        """Raise if the run may not make another model call."""
        journal, output = self._journal, self._pinned.output
        failed = journal.step.conclusion
        if failed and failed.error and output and output.retries is not None and journal.corrections > output.retries:
            message = (
                f"{self._who} got no usable answer in {journal.corrections} "
                f"{'try' if journal.corrections == 1 else 'tries'}: {failed.problem} "
                "Simplify the output type, raise output_retries, or retry the run."
            )
            raise revive(failed.error, message, {"reply": failed.reply or ""})
        limit = self._pinned.max_iterations
        if limit is not None and journal.iterations - self.free_iterations >= limit:
            raise LimitExceededError(
                f"{self._who} made {journal.iterations} model calls without finishing, and its max_iterations is "
                f"{limit}. Raise max_iterations, or retry the run to allow as many again."
            )
        self.check_tokens(spent)

    @property
    def _who(self) -> str:
        return f"Run {workflow.info().workflow_id!r} of agent {self._journal.start.agent!r}"
