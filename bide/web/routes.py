"""The API's routes. A run's id may hold slashes, so the route that ends with one comes last."""

from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query

from bide.client.listing import Listing
from bide.core.errors import BideError, ConfigurationError
from bide.core.messages import Message
from bide.core.results import RunInfo, Status
from bide.web import streaming
from bide.web.bodies import (
    Identity,
    OpenInterrupt,
    Page,
    Problem,
    RejectRequest,
    ResumeRequest,
    RunView,
    SendRequest,
    Started,
    StartRequest,
)
from bide.web.caller import Identified, no_fault_of_theirs
from bide.web.conversation import messages_so_far

# Idempotency keys and a provider's own reasoning are for tools and models, not for readers.
_PRIVATE: Any = {"reasoning": True, "doubts": True, "tool_calls": {"__all__": {"key"}}}

router = APIRouter(responses={"4XX": {"model": Problem}, "5XX": {"model": Problem}})
router.include_router(streaming.router)


async def _listing(
    caller: Identified,
    agent: str | None = None,
    user_id: str | None = None,
    label: Annotated[list[str] | None, Query(description="`name=value`. A run must have them all.")] = None,
) -> Listing:
    labels: dict[str, str] = {}
    for each in label or ():
        name, equals, value = each.partition("=")
        if not equals or labels.setdefault(name, value) != value:
            raise ConfigurationError(f"A label is given as name=value, with one value for a name. Change {each!r}.")
    return caller.listing(agent or None, user_id or None, labels)


async def _blameless() -> AsyncIterator[None]:
    with no_fault_of_theirs():
        yield


# For the routes where nothing that the caller sends can cause a ConfigurationError.
_BLAMELESS = [Depends(_blameless)]
Filtered = Annotated[Listing, Depends(_listing)]
Token = Annotated[str | None, Query(description="The `next` of the page before.")]
Limit = Annotated[int, Query(ge=1, le=200, description="How many runs a page covers.")]


@router.get("/me")
async def who_am_i(caller: Identified) -> Identity:
    """The name that the caller's answers are recorded under."""
    return Identity(by=caller.access.by)


@router.get("/interrupts")
async def list_interrupts(
    caller: Identified, listing: Filtered, page: Token = None, limit: Limit = 25
) -> Page[OpenInterrupt]:
    """What is waiting for an answer, newest run first."""
    interrupts, token = await listing.interrupts().page(page, limit)
    return Page(items=await caller.shown(interrupts), next=token)


@router.get("/runs")
async def list_runs(
    listing: Filtered, status: Status | None = None, page: Token = None, limit: Limit = 25
) -> Page[RunInfo]:
    """Open runs first, then the newest."""
    runs, token = await listing.runs(status).page(page, limit)
    return Page(items=runs, next=token)


@router.post("/runs", status_code=201)
async def start_run(caller: Identified, body: StartRequest) -> Started:
    """Start a run and return at once."""
    return await caller.start(body)


@router.post("/runs/{run_id:path}/interrupts/{interrupt_id}/resume", status_code=204, dependencies=_BLAMELESS)
async def resume(caller: Identified, run_id: str, interrupt_id: str, body: ResumeRequest | None = None) -> None:
    """Approve or answer. It succeeds only if this answer won, and a 409 says whose did."""
    body = body or ResumeRequest()
    run = await caller.to_answer(run_id, interrupt_id, body.arguments)
    await run.resume(interrupt_id, body.value, arguments=body.arguments, by=caller.access.by)


@router.post("/runs/{run_id:path}/interrupts/{interrupt_id}/reject", status_code=204, dependencies=_BLAMELESS)
async def reject(caller: Identified, run_id: str, interrupt_id: str, body: RejectRequest | None = None) -> None:
    """End the call. It succeeds only if this answer won, and a 409 says whose did."""
    run = await caller.to_answer(run_id, interrupt_id)
    await run.reject(interrupt_id, body.reason if body else None, by=caller.access.by)


@router.post("/runs/{run_id:path}/send", status_code=204)
async def send(caller: Identified, run_id: str, body: SendRequest) -> None:
    """Give a live run a message, which the model gets with its next call."""
    await (await caller.to_manage(run_id)).send(body.message)


@router.post("/runs/{run_id:path}/retry", status_code=204, dependencies=_BLAMELESS)
async def retry(caller: Identified, run_id: str) -> None:
    """Continue a failed run."""
    await (await caller.to_manage(run_id)).retry()


@router.post("/runs/{run_id:path}/cancel", status_code=204)
async def cancel(caller: Identified, run_id: str) -> None:
    """Stop a run and withdraw its interrupts."""
    await (await caller.to_manage(run_id)).cancel()


@router.get("/runs/{run_id:path}/messages", response_model_exclude={"__all__": _PRIVATE}, dependencies=_BLAMELESS)
async def read_messages(caller: Identified, run_id: str) -> list[Message]:
    """The conversation so far, earlier turns included."""
    run, _ = await caller.find(run_id)
    return await messages_so_far(caller.engine.connection, run.id)


@router.get("/runs/{run_id:path}", dependencies=_BLAMELESS)
async def read_run(caller: Identified, run_id: str) -> RunView:
    """Where a run stands, and its result once it has one. This never waits for the run."""
    run, info = await caller.find(run_id)
    state = await run.state()
    is_over = state.status not in ("running", "interrupted")
    if is_over and not info.ended_at:  # It ended between the two reads, or it was cancelled with no worker up.
        _, info = await caller.find(run_id)
    view = RunView(**{**vars(info), "status": state.status}, interrupts=await caller.shown(state.interrupts))
    if is_over and info.ended_at:
        try:
            result = await run.result()
        except BideError as error:
            if error.run_id is None:  # It is the reading that failed, not the run.
                raise
            view.error = str(error)
        else:
            view.content, view.output, view.usage = result.content, result.output, result.metadata.usage
    return view
