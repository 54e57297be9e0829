"""Fetch and decode the histories of one Workflow ID."""

from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

from temporalio.api.common.v1 import Payload, WorkflowExecution
from temporalio.api.enums.v1 import HistoryEventFilterType, PendingWorkflowTaskState
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflowservice import v1 as service
from temporalio.client import Client
from temporalio.converter import ActivitySerializationContext, WorkflowSerializationContext

from bide.core.protocol import WORKFLOW, Pinned, Start
from bide.core.unreadable import why_unreadable
from bide.history.record import Record
from bide.history.requests import ask, not_found, unwrapped

T = TypeVar("T")

_NO_WORKER_AFTER = timedelta(seconds=3)


def is_cancelled_with_no_worker(described: service.DescribeWorkflowExecutionResponse) -> bool:
    """Then nothing will close the run for now, and nothing more of it will begin."""
    task = described.pending_workflow_task
    return (
        described.workflow_extended_info.cancel_requested
        and task.state == PendingWorkflowTaskState.PENDING_WORKFLOW_TASK_STATE_SCHEDULED
        and datetime.now(UTC) - task.scheduled_time.ToDatetime(UTC) > _NO_WORKER_AFTER
    )


class History:
    """One Workflow ID's executions."""

    def __init__(self, client: Client, run_id: str, *, patient: bool = False) -> None:
        self.client, self.run_id, self.patient = client, run_id, patient
        self.converter = client.data_converter.with_context(
            WorkflowSerializationContext(namespace=client.namespace, workflow_id=run_id)
        )

    async def describe(self, execution: str = "") -> service.DescribeWorkflowExecutionResponse:
        if not 0 < len(self.run_id.encode(errors="replace")) <= 1_000:
            raise not_found(self.run_id)
        request = service.DescribeWorkflowExecutionRequest(
            namespace=self.client.namespace, execution=WorkflowExecution(workflow_id=self.run_id, run_id=execution)
        )
        response = await self._ask(self.client.workflow_service.describe_workflow_execution, request)
        if response.workflow_execution_info.type.name != WORKFLOW:
            raise not_found(self.run_id)
        return response

    async def latest(self) -> str:
        """The Temporal run id of the current execution."""
        return (await self.describe()).workflow_execution_info.execution.run_id

    async def pages(self, execution: str, **options: Any) -> AsyncIterator[list[HistoryEvent]]:
        request = service.GetWorkflowExecutionHistoryRequest(
            namespace=self.client.namespace,
            execution=WorkflowExecution(workflow_id=self.run_id, run_id=execution),
            skip_archival=True,
            **options,
        )
        while True:
            response = await self._ask(self.client.workflow_service.get_workflow_execution_history, request)
            yield list(response.history.events)
            if not response.next_page_token:
                return
            request.next_page_token = response.next_page_token

    async def events(self, execution: str, *, follow: bool = False) -> AsyncIterator[HistoryEvent]:
        """What is there now or, following, all up to the execution's end."""
        async for page in self.pages(execution, wait_new_event=follow):
            for event in page:
                yield event

    async def end(self, execution: str = "") -> HistoryEvent:
        """Wait for the execution's last event."""
        only_last = HistoryEventFilterType.HISTORY_EVENT_FILTER_TYPE_CLOSE_EVENT
        while True:
            async for page in self.pages(execution, wait_new_event=True, history_event_filter_type=only_last):
                if page:
                    return page[-1]

    async def start(self, execution: str) -> Start:
        """The input of the execution."""
        return Start.checked(await self.input(await self._first(execution)))

    async def pinned(self, execution: str) -> Pinned | None:
        """What the run pinned when it opened, if it has."""
        record = Record(self, execution)
        async for event in self.events(execution):
            if event.event_id == 1 and isinstance(fields := await self.input(event), dict) and fields.get("resumed"):
                return Pinned.model_validate(fields["resumed"]["pinned"])
            if (report := await record.report(event)) and report.pinned:
                return report.pinned
            if not event.HasField("workflow_execution_signaled_event_attributes"):
                await record.apply(event)
        return None

    async def input(self, first: HistoryEvent) -> Any:
        """What an execution was started with, which may be anything."""
        payloads = first.workflow_execution_started_event_attributes.input.payloads
        fields = await self.decode(payloads[0]) if len(payloads) == 1 else None
        if error := why_unreadable(fields):
            raise error
        return fields

    async def executions(self) -> list[str]:
        """The Temporal run ids of the run, oldest first. Retention may have removed all but the last."""
        latest = await self.latest()
        fields = await self.input(await self._first(latest))
        earlier = fields.get("earlier") if isinstance(fields, dict) else None
        return [*map(str, earlier), latest] if isinstance(earlier, list) else [latest]

    async def decode(
        self, payload: Payload, hint: Any = None, activity: ActivitySerializationContext | None = None
    ) -> Any:
        converter = self.client.data_converter.with_context(activity) if activity else self.converter
        return (await unwrapped(converter.decode([payload], [hint] if hint else None)))[0]

    async def record(self, execution: str = "") -> Record:
        """Where an execution stands. With none named, where the run does."""
        record = Record(self, execution or await self.latest())
        async for event in self.events(record.execution):
            await record.apply(event)
        return await self.record() if record.successor and not execution else record

    async def _first(self, execution: str) -> HistoryEvent:
        return (await anext(self.pages(execution, maximum_page_size=1)))[0]

    async def _ask(self, method: Callable[..., Awaitable[T]], request: Any) -> T:
        return await ask(lambda: method(request, retry=True), self.run_id, patient=self.patient)
