"""Ask Temporal what it still holds: which runs, and which of the store's values its histories and schedules name."""

import asyncio
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

from google.protobuf.message import Message
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import WorkflowExecutionStatus
from temporalio.api.workflowservice import v1 as service
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from bide.core.protocol import SUBAGENT_MARK
from bide.history.requests import is_passing
from bide.store.scope import RPC_TIMEOUT
from bide.store.sql import KEY_LENGTH

AT_ONCE = 16

# A reference to a stored value is plain JSON even under a codec, so it can be found without decoding anything.
_KEY = re.compile(rb'"([0-9a-f]{%d})"' % KEY_LENGTH)
_SUFFIX = re.compile(rf"{SUBAGENT_MARK}.*|-\d{{4}}-\d\d-\d\dT[\d:.]+Z$", re.DOTALL)


def family_of(run_id: str) -> str:
    """A subagent's root run, or the Workflow ID to which a schedule added a time. For any other run, its own id."""
    return _SUFFIX.sub("", run_id) or run_id


def keys_in(record: Message) -> set[str]:
    return {key.decode() for key in _KEY.findall(record.SerializeToString())}


async def holds(client: Client, run_id: str) -> bool:
    """Unlike a listing, this never lags."""
    execution = WorkflowExecution(workflow_id=run_id)
    request = service.DescribeWorkflowExecutionRequest(namespace=client.namespace, execution=execution)
    # The input of a start that was refused for its id is stored too, and no run can have that id.
    with _unless(RPCStatusCode.NOT_FOUND, RPCStatusCode.INVALID_ARGUMENT):
        await client.workflow_service.describe_workflow_execution(request, retry=True, timeout=RPC_TIMEOUT)
        return True
    return False


async def histories(client: Client) -> AsyncIterator[tuple[str, set[str]]]:
    """For every execution in the namespace, of any workflow type: its Workflow ID, and the keys in its history."""
    turns = asyncio.Semaphore(AT_ONCE)

    async def read(workflow_id: str, execution: str) -> tuple[str, set[str]]:
        handle, keys = client.get_workflow_handle(workflow_id, run_id=execution), set[str]()
        async with turns:
            with _unless(RPCStatusCode.NOT_FOUND):
                async for event in handle.fetch_history_events(skip_archival=True, rpc_timeout=RPC_TIMEOUT):
                    keys |= keys_in(event)
        return workflow_id, keys

    listing = client.list_workflows(rpc_timeout=RPC_TIMEOUT)
    while True:
        await listing.fetch_next_page()
        for found in await asyncio.gather(*(read(each.id, each.run_id) for each in listing.current_page or ())):
            yield found
        if not listing.next_page_token:
            return


async def schedules(client: Client) -> AsyncIterator[tuple[list[str], set[str]]]:
    """For every schedule: the runs or families whose values its next run may be given, and the keys in its input."""
    async for entry in await client.list_schedules(rpc_timeout=RPC_TIMEOUT):
        # The bare request, since the SDK's would fetch and decode the input.
        request = service.DescribeScheduleRequest(namespace=client.namespace, schedule_id=entry.id)
        with _unless(RPCStatusCode.NOT_FOUND):
            found = await client.workflow_service.describe_schedule(request, retry=True, timeout=RPC_TIMEOUT)
            recent = found.info.recent_actions
            runs = [each.start_workflow_result.workflow_id for each in recent]
            # Each run starts with the result of the last that completed. If that is no recent one, it may be any.
            completed = WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_COMPLETED
            known = any(each.start_workflow_status == completed for each in recent)
            yield runs if known else list(map(family_of, runs)), keys_in(found)


@contextmanager
def _unless(*statuses: RPCStatusCode) -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        if error.status not in statuses or is_passing(error):
            raise
