"""Continue a failed run under its id, from its last entry."""

from temporalio.api.common.v1 import Payloads, SearchAttributes
from temporalio.api.enums.v1 import WorkflowIdReusePolicy
from temporalio.api.workflowservice.v1 import StartWorkflowExecutionRequest
from temporalio.service import RPCError, RPCStatusCode

from bide.client.connection import Connection
from bide.client.outcomes import status_of
from bide.core import visibility
from bide.core.errors import RunConflictError
from bide.core.messages import Reply
from bide.core.opening import continuation
from bide.core.protocol import Resumed
from bide.core.step import Step
from bide.history.reader import History
from bide.history.requests import ask, unwrapped
from bide.store.sessions import Lease
from bide.store.values import owned_by


async def retry(connection: Connection, history: History) -> None:
    described = await history.describe()
    info = described.workflow_execution_info
    record = await history.record(info.execution.run_id)
    if not (record.end and record.end.HasField("workflow_execution_failed_event_attributes")):
        status = "timed out" if status_of(record) == "failed" else "running" if record.successor else status_of(record)
        raise RunConflictError(f"Run {history.run_id!r} is {status}, and only a failed run can be retried.")
    start = await history.start(record.execution)
    resumed = None
    if (snapshot := record.snapshot) and (pinned := await history.pinned(record.execution)):
        entries = await connection.pages.transcript(snapshot)
        resumed = Resumed(
            pinned=pinned,
            snapshot=snapshot,
            step=Step.after(entries),
            last_reply=next((each.content for each in reversed(entries) if isinstance(each, Reply)), None),
            free_iterations=snapshot.iterations,
            free_tokens=snapshot.usage.total_tokens,
            retried=True,
        )
        if start.session:
            await Lease(connection.access, connection.client, start.session).rejoin(history.run_id, snapshot.page)
    again = continuation(start, record.execution, resumed)
    if not resumed:  # It never opened, so no transcript has the messages that it accepted.
        again.sent = [*(start.sent or ()), *record.accepted] or None
    with owned_by(history.run_id):
        payloads = await unwrapped(history.converter.encode([again]))
    # So that it is listed before a worker takes it up.
    had, keys = info.search_attributes.indexed_fields, (visibility.AGENT, visibility.USER, visibility.LABELS)
    request = StartWorkflowExecutionRequest(
        namespace=connection.client.namespace,
        identity=connection.client.identity,
        workflow_id=history.run_id,
        workflow_type=info.type,
        task_queue=described.execution_config.task_queue,
        user_metadata=described.execution_config.user_metadata,
        input=Payloads(payloads=payloads),
        search_attributes=SearchAttributes(indexed_fields={key.name: had[key.name] for key in keys if key.name in had}),
        workflow_id_reuse_policy=WorkflowIdReusePolicy.WORKFLOW_ID_REUSE_POLICY_ALLOW_DUPLICATE_FAILED_ONLY,
        # Two retries of one failure are one request, even if the first has already run and failed again.
        request_id=record.execution,
    )

    async def launch() -> None:
        try:
            await connection.client.workflow_service.start_workflow_execution(request, retry=True)
        except RPCError as error:
            if error.status != RPCStatusCode.ALREADY_EXISTS:
                raise

    await ask(launch)
