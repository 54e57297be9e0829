"""Deliver events to `notify` hooks, apart from the run that they are about."""

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError

from bide.core.protocol import NOTICE_WORKFLOW, Notice


@workflow.defn(name=NOTICE_WORKFLOW, sandboxed=False)
class AgentNotice:
    @workflow.run
    async def run(self, notice: Notice) -> None:
        failures = []
        for event in notice.events:
            try:
                await workflow.execute_activity(
                    "notify",
                    Notice(agents=notice.agents, events=[event]),
                    summary=event.type,
                    start_to_close_timeout=timedelta(minutes=2),
                    heartbeat_timeout=timedelta(seconds=30),
                    retry_policy=RetryPolicy(maximum_interval=timedelta(minutes=10), maximum_attempts=150),
                )
            except ActivityError as failure:
                failures.append(failure)
        if failures:
            raise failures[0]
