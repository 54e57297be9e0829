"""Read what Temporal has recorded of a run. None of this needs a worker."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

from pydantic import ValidationError
from temporalio.api.common.v1 import Payload, WorkflowExecution
from temporalio.api.enums.v1 import HistoryEventFilterType, PendingWorkflowTaskState
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflowservice import v1 as service
from temporalio.client import Client
from temporalio.converter import ActivitySerializationContext, WorkflowSerializationContext
from temporalio.exceptions import TemporalError
from temporalio.service import RPCError, RPCStatusCode

from bide.core.data import clip
from bide.core.errors import BideError, ConfigurationError, RunNotFoundError, UnavailableError
from bide.core.interrupts import SIGNALS, Answer, AnswerSignal, Interrupt, Ledger
from bide.core.messages import Content
from bide.core.protocol import NOTE, WORKFLOW, Note, Pinned, Report, Sent, Snapshot, Start
from bide.core.unreadable import ANOTHER_STORE, store_of, why_unreadable
from bide.store.values import owned_by

T = TypeVar("T")

_PASSING = {
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.CANCELLED,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.UNKNOWN,
    RPCStatusCode.INTERNAL,
    RPCStatusCode.ABORTED,
    RPCStatusCode.RESOURCE_EXHAUSTED,
}
ENDS = {f"workflow_execution_{how}_event_attributes" for how in ("completed", "failed", "canceled", "terminated")} | {
    "workflow_execution_timed_out_event_attributes",
    "workflow_execution_continued_as_new_event_attributes",
}
_ACTIVITY_ENDS = {f"activity_task_{how}_event_attributes" for how in ("completed", "failed", "canceled", "timed_out")}
_NO_WORKER_AFTER = timedelta(seconds=3)


def is_passing(error: RPCError) -> bool:
    """Whether the same request may succeed later."""
    return error.status in _PASSING


async def ask(request: Callable[[], Awaitable[T]], run_id: str | None = None, *, patient: bool = False) -> T:
    """Make a request of Temporal, with bide's errors. A patient one rides out a restart of the server."""
    while True:
        try:
            return await request()
        except RPCError as error:
            if error.status == RPCStatusCode.NOT_FOUND and run_id is not None:
                raise not_found(run_id) from None
            if not is_passing(error):
                raise BideError(f"Temporal refused the request: {error.message}") from None
            if not patient:
                raise UnavailableError(
                    f"Temporal did not answer: {error.message}. Check that the server is up, then try again."
                ) from None
        await asyncio.sleep(0.25)


def not_found(run_id: str) -> RunNotFoundError:
    return RunNotFoundError(
        f"There is no run {clip(run_id, 200)!r} in this namespace. Check the id against engine.runs() or `bide runs`. "
        "Temporal forgets a finished run when the namespace's retention has passed."
    )


def is_cancelled_with_no_worker(described: service.DescribeWorkflowExecutionResponse) -> bool:
    """Then nothing will close the run for now, and nothing more of it will begin."""
    task = described.pending_workflow_task
    return (
        described.workflow_extended_info.cancel_requested
        and task.state == PendingWorkflowTaskState.PENDING_WORKFLOW_TASK_STATE_SCHEDULED
        and datetime.now(UTC) - task.scheduled_time.ToDatetime(UTC) > _NO_WORKER_AFTER
    )


async def unwrapped(work: Awaitable[T]) -> T:
    """Await something that converts payloads. The SDK wraps the store's errors, which are the ones worth reading."""
    try:
        return await work
    except TemporalError as error:
        if isinstance(error.__cause__, BideError):
            raise error.__cause__ from None
        raise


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

    async def report(self, event: HistoryEvent, activity: ActivitySerializationContext | None = None) -> Report | None:
        """What an activity, regular or inline, reported in this event. A codec may need to know the `activity`."""
        payloads = event.activity_task_completed_event_attributes.result.payloads
        marker = event.marker_recorded_event_attributes
        if marker.marker_name == "core_local_activity" and "result" in marker.details:
            payloads = marker.details["result"].payloads
        report: Report | None = await self.decode(payloads[0], Report, activity) if payloads else None
        return report

    async def encode(self, value: Any) -> list[Payload]:
        with owned_by(self.run_id):
            return await unwrapped(self.converter.encode([value]))

    async def decode(
        self, payload: Payload, hint: Any = None, activity: ActivitySerializationContext | None = None
    ) -> Any:
        converter = self.client.data_converter.with_context(activity) if activity else self.converter
        return (await unwrapped(converter.decode([payload], [hint] if hint else None)))[0]

    async def record(self, execution: str = "") -> "Record":
        """Where an execution stands. With none named, where the run does."""
        record = Record(self, execution or await self.latest())
        async for event in self.events(record.execution):
            await record.apply(event)
        return await self.record() if record.successor and not execution else record

    async def _first(self, execution: str) -> HistoryEvent:
        return (await anext(self.pages(execution, maximum_page_size=1)))[0]

    async def _ask(self, method: Callable[..., Awaitable[T]], request: Any) -> T:
        return await ask(lambda: method(request, retry=True), self.run_id, patient=self.patient)


class Record:
    """An execution as its history shows it, signals that no worker has seen yet included."""

    def __init__(self, history: History, execution: str) -> None:
        self.execution, self.last_event = execution, 0
        self.ledger = Ledger(history.run_id)
        self.snapshot: Snapshot | None = None
        self.closing = self.cancelled = False
        self.end: HistoryEvent | None = None
        self.fates: dict[str, BideError | None] = {}
        """By the token of each answer: why it changed nothing, or None if it won."""
        self.sent: dict[str, bool] = {}
        """By the token of each message: whether the run accepted it."""
        self.message: Content | None = None
        """The message in the last event, if it held one that the run accepted."""
        self.pending: dict[int, ActivitySerializationContext] = {}
        """The regular activities that have not ended, by the id of the event that scheduled each."""
        self._history, self._task_queue = history, ""
        self._parked: list[str] = []

    @property
    def successor(self) -> str:
        return self.end.workflow_execution_continued_as_new_event_attributes.new_execution_run_id if self.end else ""

    @property
    def interrupts(self) -> list[Interrupt]:
        now = datetime.now(UTC)
        return [each for each in self.ledger.open.values() if not each.is_due(now)]

    @property
    def is_parked(self) -> bool:
        return bool(self._parked) and {each.id for each in self.interrupts}.issuperset(self._parked)

    def activity(self, event: HistoryEvent) -> ActivitySerializationContext | None:
        """The activity whose result the next event holds, if it holds one."""
        marker = event.marker_recorded_event_attributes
        if marker.marker_name == "core_local_activity" and "result" in marker.details:
            inline = json.loads(marker.details["data"].payloads[0].data)
            return self._activity(inline["activity_type"], inline["activity_id"], self._task_queue, is_local=True)
        return self.pending.get(event.activity_task_completed_event_attributes.scheduled_event_id)

    async def report(self, event: HistoryEvent) -> Report | None:
        """What an activity reported in the next event."""
        return await self._history.report(event, self.activity(event))

    async def apply(self, event: HistoryEvent) -> tuple[Note | None, list[tuple[Interrupt, Answer]]]:
        """Take the next event. Returns the note that it holds, and the interrupts that it closed."""
        kind = event.WhichOneof("attributes")
        note, answers, self.message, self.last_event = None, [], None, event.event_id
        if kind == "workflow_execution_started_event_attributes":
            started = event.workflow_execution_started_event_attributes
            self._task_queue = started.task_queue.name
            if started.continued_execution_run_id and NOTE in started.memo.fields:
                await self._take_note(started.memo.fields[NOTE])
        elif kind == "activity_task_scheduled_event_attributes":
            task = event.activity_task_scheduled_event_attributes
            name, queue = task.activity_type.name, task.task_queue.name
            self.pending[event.event_id] = self._activity(name, task.activity_id, queue, is_local=False)
        elif kind in _ACTIVITY_ENDS:
            self.pending.pop(getattr(event, kind).scheduled_event_id, None)
        elif kind == "workflow_properties_modified_event_attributes":
            fields = event.workflow_properties_modified_event_attributes.upserted_memo.fields
            if NOTE in fields:
                note = await self._take_note(fields[NOTE])
                answers = note.closed or []
        elif kind == "workflow_execution_signaled_event_attributes":
            answers = await self._take_signal(event)
        elif kind == "workflow_execution_cancel_requested_event_attributes":
            self.cancelled = not self.closing
            answers = self._withdrawals(event)
        elif kind in ENDS:
            self.end = event
            answers = [] if self.successor else self._withdrawals(event)
        if self.cancelled and note and note.opened:
            answers = answers + self._withdrawals(event)
        return note, [(interrupt, each) for each in answers if (interrupt := self.ledger.close(each))]

    def _activity(self, name: str, id: str, task_queue: str, *, is_local: bool) -> ActivitySerializationContext:
        return ActivitySerializationContext(
            namespace=self._history.client.namespace,
            workflow_id=self._history.run_id,
            workflow_type=WORKFLOW,
            activity_type=name,
            activity_id=id,
            activity_task_queue=task_queue,
            is_local=is_local,
        )

    async def _take_note(self, payload: Payload) -> Note:
        note: Note = await self._history.decode(payload, Note)
        self.ledger.open.update((each.id, each) for each in note.opened or ())
        self.snapshot = note.snapshot or self.snapshot
        self.closing |= bool(note.closing)
        self._parked = note.parked or self._parked
        return note

    async def _take_signal(self, event: HistoryEvent) -> list[Answer]:
        signalled = event.workflow_execution_signaled_event_attributes
        name, payloads = signalled.signal_name, signalled.input.payloads
        if len(payloads) != 1 or (name not in SIGNALS and name != "send"):
            return []
        fields = await self._history.decode(payloads[0])
        if (
            (home := store_of(fields))
            and (pinned := await self._history.pinned(self.execution))
            and home == pinned.store
        ):
            raise ConfigurationError(ANOTHER_STORE)  # It is no stray signal, so ignoring it would misjudge the run.
        if name == "send":
            with suppress(ValidationError):
                sent, accepted = Sent.model_validate(fields), not self.closing
                self.sent[sent.token or ""], self.message = accepted, sent.message if accepted else None
            return []
        with suppress(ValidationError):
            signal = AnswerSignal.model_validate(fields)
            try:
                answer = self.ledger.judge(SIGNALS[name], signal, event.event_time.ToDatetime(UTC))
            except BideError as error:
                self.fates.setdefault(signal.token or "", error)
            else:
                self.fates.setdefault(signal.token or "", None)
                return [answer]
        return []

    def _withdrawals(self, event: HistoryEvent) -> list[Answer]:
        at = event.event_time.ToDatetime(UTC)
        return [Answer(interrupt_id=each, outcome="withdrawn", at=at) for each in self.ledger.open]
