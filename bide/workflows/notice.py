"""Deliver events to `notify` hooks, apart from the run that they are about."""

import asyncio
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

from bide.core.events import Event
from bide.core.protocol import NOTICE_WORKFLOW, Notice
from bide.workflows.dispatch import REGULAR_AT_ONCE


@workflow.defn(name=NOTICE_WORKFLOW, sandboxed=False)
class AgentNotice:
    @workflow.run
    async def run(self, notice: Notice) -> None:
        slots = asyncio.Semaphore(REGULAR_AT_ONCE)

        async def deliver(event: Event) -> None:
            async with slots:
                await workflow.execute_activity(
                    "notify",
                    Notice(agents=notice.agents, events=[event]),
                    summary=event.type,
                    start_to_close_timeout=timedelta(minutes=2),
                    heartbeat_timeout=timedelta(seconds=30),
                    retry_policy=RetryPolicy(maximum_interval=timedelta(minutes=10), maximum_attempts=150),
                )

        # Side by side, so that an event which a hook cannot take holds up no other.
        for failure in await asyncio.gather(*map(deliver, notice.events), return_exceptions=True):
            if failure:
                raise failure
