"""List runs and open interrupts. Temporal's visibility store finds the runs, and each one's history has the truth."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from datetime import UTC
from typing import Any, get_args
from urllib.parse import unquote

from temporalio.api.enums.v1 import WorkflowExecutionStatus as Execution
from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.api.workflowservice.v1 import ListWorkflowExecutionsRequest
from temporalio.converter import decode_search_attributes

from bide.client.connection import Connection
from bide.client.outcomes import status_of
from bide.core import visibility
from bide.core.errors import ConfigurationError, RunNotFoundError
from bide.core.interrupts import Interrupt
from bide.core.protocol import SUBAGENT_MARK, WORKFLOW
from bide.core.results import RunInfo, Status
from bide.store.history import History, ask
from bide.worker.attributes import are_registered

_PAGE = 100
_READS_AT_ONCE = 16
_STATUSES: dict[int, Status] = {
    Execution.WORKFLOW_EXECUTION_STATUS_COMPLETED: "completed",
    Execution.WORKFLOW_EXECUTION_STATUS_FAILED: "failed",
    Execution.WORKFLOW_EXECUTION_STATUS_TIMED_OUT: "failed",
    Execution.WORKFLOW_EXECUTION_STATUS_CANCELED: "cancelled",
    Execution.WORKFLOW_EXECUTION_STATUS_TERMINATED: "cancelled",
}
_CLAUSES: dict[Status | None, str] = {
    None: "ExecutionStatus != 'ContinuedAsNew'",
    "running": "ExecutionStatus = 'Running'",
    "interrupted": f"ExecutionStatus = 'Running' AND {visibility.STATUS.name} = 'interrupted'",
    "completed": "ExecutionStatus = 'Completed'",
    "failed": "ExecutionStatus IN ('Failed', 'TimedOut')",
    "cancelled": "ExecutionStatus IN ('Canceled', 'Terminated')",
}


@dataclass(frozen=True)
class Listing:
    """A filter, and the pages of what it matches. A page's token is empty for the first, and after the last."""

    connection: Connection
    agent: str | None = None
    user_id: str | None = None
    labels: Mapping[str, str] | None = None

    async def interrupts(self) -> AsyncIterator[Interrupt]:
        seen: set[str] = set()  # A run that continues as new meanwhile may be listed twice.
        token = b""
        while True:
            page, token = await self.interrupt_page(token, _PAGE)
            for interrupt in page:
                if interrupt.id not in seen:
                    seen.add(interrupt.id)
                    yield interrupt
            if not token:
                return

    async def interrupt_page(self, token: bytes, runs: int) -> tuple[list[Interrupt], bytes]:
        """The open interrupts of so many runs, newest run first."""
        listed, token = await self._page(_CLAUSES["interrupted"], visibility.ASKING.name, token, runs)
        slots = asyncio.Semaphore(_READS_AT_ONCE)

        async def read(info: WorkflowExecutionInfo) -> list[Interrupt]:
            # An answer that no worker has seen yet shows only in the history.
            history, run = History(self.connection.client, info.execution.workflow_id), _info(info)
            if not self._matches(run):
                return []
            try:
                async with slots:
                    record = await history.record(info.execution.run_id)
                    record = await history.record() if record.successor else record
            except RunNotFoundError:
                return []
            return [each for each in record.interrupts if self.agent in (None, run.agent, each.agent)]

        return [each for found in await asyncio.gather(*map(read, listed)) for each in found], token

    async def runs(self, status: Status | None) -> AsyncIterator[RunInfo]:
        seen: set[str] = set()
        token = b""
        while True:
            page, token = await self.run_page(status, token, _PAGE)
            for run in page:
                if run.id not in seen:
                    seen.add(run.id)
                    yield run
            if not token:
                return

    async def run_page(self, status: Status | None, token: bytes, runs: int) -> tuple[list[RunInfo], bytes]:
        """Open runs first, then the newest."""
        if status not in _CLAUSES:
            raise ConfigurationError(f"status= is one of {', '.join(get_args(Status))}, not {status!r}.")
        listed, token = await self._page(_CLAUSES[status], visibility.AGENT.name, token, runs)
        slots = asyncio.Semaphore(_READS_AT_ONCE)

        async def check(info: WorkflowExecutionInfo) -> RunInfo | None:
            history, run = History(self.connection.client, info.execution.workflow_id), _info(info)
            if not self._matches(run) or self.agent not in (None, run.agent):
                return None
            try:
                async with slots:
                    if run.status == "failed" and await history.latest() != info.execution.run_id:
                        return None  # It was retried.
                    if run.status == "interrupted":
                        run.status = status_of(await history.record())
            except RunNotFoundError:
                return None
            return run if status in (None, run.status) else None

        return [run for run in await asyncio.gather(*map(check, listed)) if run], token

    async def _page(
        self, clause: str, agent_attribute: str, token: bytes, size: int
    ) -> tuple[list[WorkflowExecutionInfo], bytes]:
        client = self.connection.client
        clauses = [f"WorkflowType = '{WORKFLOW}'", clause, *visibility.filters(self.user_id, self.labels)]
        if self.agent is not None:
            clauses.append(f"{agent_attribute} = '{visibility.escape(self.agent)}'")
        query = " AND ".join(clauses)
        if not self.connection.has_attributes and "Bide" in query and not await ask(lambda: are_registered(client)):
            return [], b""  # No worker has ever run here.
        request = ListWorkflowExecutionsRequest(
            namespace=client.namespace, query=query, page_size=size, next_page_token=token
        )
        response = await ask(lambda: client.workflow_service.list_workflow_executions(request, retry=True))
        roots = [each for each in response.executions if SUBAGENT_MARK not in each.execution.workflow_id]
        return roots, response.next_page_token

    def _matches(self, run: RunInfo) -> bool:
        """Some visibility stores match loosely, and a filter may be all that keeps two tenants apart."""
        return self.user_id in (None, run.user_id) and (self.labels or {}).items() <= run.labels.items()


def _info(info: WorkflowExecutionInfo) -> RunInfo:
    values: Mapping[str, list[Any]] = decode_search_attributes(info.search_attributes)
    agent, user_id = (next(map(unquote, values.get(key.name, ())), None) for key in (visibility.AGENT, visibility.USER))
    return RunInfo(
        id=info.execution.workflow_id,
        agent=agent,
        status=_STATUSES.get(info.status, "interrupted" if values.get(visibility.STATUS.name) else "running"),
        user_id=user_id,
        labels=visibility.labels_from(values.get(visibility.LABELS.name, ())),
        started_at=info.start_time.ToDatetime(UTC),
        ended_at=info.close_time.ToDatetime(UTC) if info.HasField("close_time") else None,
    )
