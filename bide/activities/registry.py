"""bide's activities as Temporal sees them."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from temporalio import activity

from bide.activities.attempt import Attempt, Retry
from bide.activities.bookkeeping import read_verdict, record_answer, save_transcript
from bide.activities.host import Host, call
from bide.activities.model import call_model
from bide.activities.opening import open_run
from bide.activities.tool import call_tool
from bide.core.errors import BideError
from bide.core.protocol import Notice, Report, Task

_NOTIFY_TIMEOUT = 60


class Activities:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._attempts: set[Attempt] = set()

    def definitions(self) -> list[Callable[..., Any]]:
        async def notify(notice: Notice) -> Report:
            return await self._attend(partial(self._notify, notice), 0)

        steps = (open_run, call_model, call_tool, save_transcript, record_answer, read_verdict)
        return [activity.defn(notify), *map(self._define, steps)]

    def give_up(self) -> None:
        """The time to drain is over."""
        for attempt in self._attempts:
            attempt.stop("drained")

    def _define(self, step: Callable[[Host, Attempt, Task], Awaitable[Report]]) -> Callable[..., Any]:
        async def run(task: Task) -> Report:
            return await self._attend(lambda attempt: step(self._host, attempt, task), task.spent or 0)

        return activity.defn(name=step.__name__)(run)

    async def _attend(self, work: Callable[[Attempt], Awaitable[Report]], spent: int) -> Report:
        attempt = Attempt(self._host, spent)
        self._attempts.add(attempt)
        try:
            return await attempt.attend(work)
        finally:
            self._attempts.discard(attempt)

    async def _notify(self, notice: Notice, attempt: Attempt) -> Report:
        try:
            # A parent and its subagent may share a hook, which then hears of the event once.
            hooks = dict.fromkeys(self._host.agent(name).notify for name in notice.agents)
            tellings = [partial(call, hook, notice.events[0]) for hook in hooks if hook]
            runs = [self._host.run("A notify hook", each, _NOTIFY_TIMEOUT) for each in tellings]
            for failure in await asyncio.gather(*runs, return_exceptions=True):  # One that fails silences no other.
                if isinstance(failure, BaseException):
                    raise failure
        except BideError as error:
            raise Retry(error, min(2.0 ** min(attempt.number - 2, 10), 600)) from None
        return Report()
