"""A run's events as server-sent events."""

import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated

from fastapi import APIRouter, Depends, Header, HTTPException, Query, Request
from fastapi.sse import EventSourceResponse, ServerSentEvent

from bide.core.errors import BideError
from bide.core.events import Event
from bide.history.reader import History, is_cancelled_with_no_worker
from bide.web.caller import Identified, identify, no_fault_of_theirs

_SECONDS_TRUSTED = 30

router = APIRouter()


async def _opened(
    caller: Identified,
    run_id: str,
    last_event_id: Annotated[str | None, Header(description="Takes the place of `after`.")] = None,
    after: Annotated[str | None, Query(description="The cursor of the last event that you have.")] = None,
    follow: Annotated[bool, Query(description="If false, the stream ends with what there is now.")] = True,
) -> AsyncIterator[AsyncIterator[Event]]:
    """Refuses a wrong run or cursor while the response can still have a status that says so."""
    run, info = await caller.find(run_id)
    cursor = last_event_id or after or None
    history = History(caller.engine.client, run.id)
    with no_fault_of_theirs():
        await history.executions()  # Without the run's store or key, the stream would be an empty 200.
    if cursor:
        is_over = info.ended_at or is_cancelled_with_no_worker(await history.describe())
        async with aclosing(run.events(cursor, follow=False)) as recorded:
            if await anext(recorded, None) is None and is_over:
                raise HTTPException(204)  # The one thing that stops an EventSource from coming back for ever.
    async with aclosing(run.events(cursor, follow=follow)) as events:
        yield events


@router.get("/runs/{run_id:path}/events", response_class=EventSourceResponse)
async def stream_events(
    request: Request, run_id: str, events: Annotated[AsyncIterator[Event], Depends(_opened)]
) -> AsyncIterator[ServerSentEvent]:
    """Each message's `data` is an event as JSON, and its `id` is the event's cursor. 204 once all have been had."""
    checked = time.monotonic()
    async for event in events:
        # A stream can stay open for a month, and its reader may have lost their access since.
        if time.monotonic() - checked > _SECONDS_TRUSTED:
            try:
                await (await identify(request)).find(run_id)
            except (BideError, HTTPException):
                return
            checked = time.monotonic()
        yield ServerSentEvent(raw_data=event.model_dump_json(), id=event.cursor)
