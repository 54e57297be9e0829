"""Tell a person who waits for a run why it is not moving."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta

from temporalio.api.enums.v1 import PendingWorkflowTaskState
from temporalio.client import Client
from temporalio.exceptions import ApplicationError

from bide.cli.terminal import remark
from bide.core.errors import BideError
from bide.history.reader import History

_PATIENCE = timedelta(seconds=2)


@contextmanager
def explained(client: Client, run_id: str) -> Iterator[None]:
    """While in here, each cause of a delay is printed once."""
    watching = asyncio.create_task(_watch(History(client, run_id)))
    try:
        yield
    finally:
        watching.cancel()


async def _watch(history: History) -> None:
    told: set[str] = set()
    while True:
        await asyncio.sleep(_PATIENCE.total_seconds())
        with suppress(BideError):
            async for cause in _causes(history):
                if cause not in told:
                    told.add(cause)
                    remark(f"{cause}\nThe run keeps trying. Ctrl-C stops the waiting, not the run.")


async def _causes(history: History) -> AsyncIterator[str]:
    described = await history.describe()
    task, queue = described.pending_workflow_task, described.execution_config.task_queue.name
    is_untaken = task.state == PendingWorkflowTaskState.PENDING_WORKFLOW_TASK_STATE_SCHEDULED
    if is_untaken and datetime.now(UTC) - task.scheduled_time.ToDatetime(UTC) > _PATIENCE * 0.75:
        yield f"No worker on task queue {queue!r} has taken the run. Start one with `bide dev` or `bide worker`."
    failed = {each.activity_id: each for each in described.pending_activities if each.HasField("last_failure")}
    if not failed:
        return
    for activity in (await history.record()).pending.values():  # A codec may need to know the activity.
        if activity.activity_id in failed:
            converter = history.client.data_converter.with_context(activity)
            failure = await converter.decode_failure(failed[activity.activity_id].last_failure)
            if isinstance(failure, ApplicationError):  # A worker lacks the agent or tool, or a call is being retried.
                yield failure.message
