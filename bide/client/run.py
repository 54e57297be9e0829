"""A handle on one run. It holds no state, so any process can get one by id, and none of it needs a worker."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any, Generic

from bide.agents.schemas import Shape
from bide.client import answering, outcomes, retrying
from bide.client.connection import Connection
from bide.client.events import events
from bide.core.errors import RunConflictError
from bide.core.events import Event
from bide.core.messages import File, Image, Text
from bide.core.protocol import SUBAGENT_MARK
from bide.core.results import OutputT, RunResult, RunState
from bide.history.reader import History
from bide.history.requests import ask

MessageInput = str | Sequence[str | Text | Image | File | Mapping[str, Any]]


class Run(Generic[OutputT]):
    def __init__(self, connection: Connection, id: str, shape: Shape | None, *, just_started: bool = False) -> None:
        if SUBAGENT_MARK in id:
            root = id.partition(SUBAGENT_MARK)[0]
            raise RunConflictError(f"{id!r} is a part of run {root!r}. Read and answer it through that run.")
        self.id = id
        self._connection, self._shape, self._just_started = connection, shape, just_started
        self._history = History(connection.client, id)

    def __repr__(self) -> str:
        return f"Run({self.id!r})"

    async def state(self) -> RunState:
        record = await self._history.record()
        return RunState(status=outcomes.status_of(record), interrupts=record.interrupts)

    async def wait(self) -> RunResult[OutputT]:
        """Wait until the run completes, or until only answers can move it. Raises if it fails or is cancelled."""
        return await self._outcome(or_pause=True)

    async def result(self) -> RunResult[OutputT]:
        """Wait until the run completes, through any pauses. Raises if it fails or is cancelled."""
        return await self._outcome(or_pause=False)

    async def resume(
        self, interrupt_id: str, value: Any = None, *, arguments: Mapping[str, Any] | None = None, by: str | None = None
    ) -> None:
        """Approve, or answer with `value`, optionally changing some `arguments`. Returns only if this answer won."""
        await answering.answer(self._history, "resume", interrupt_id, value=value, arguments=arguments, by=by)

    async def reject(self, interrupt_id: str, reason: str | None = None, *, by: str | None = None) -> None:
        """End the call, and tell the model `reason`. Returns only if this answer won."""
        await answering.answer(self._history, "reject", interrupt_id, reason=reason, by=by)

    async def send(self, message: MessageInput) -> None:
        """Steer a live run. The model gets the message with its next call, after the results of any open calls."""
        await answering.send(self._history, message)

    async def cancel(self) -> None:
        """Stop the run and its subagents, and withdraw their interrupts. A run that has ended stays as it is."""
        await self._history.describe()
        await ask(self._connection.client.get_workflow_handle(self.id).cancel, self.id)

    async def retry(self) -> None:
        """Continue a failed run under its id. No finished call runs again, and its limits start afresh."""
        await retrying.retry(self._connection, self._history)

    def events(self, after: str | None = None, *, follow: bool = True) -> AsyncGenerator[Event, None]:
        """All that happens in the run, from its start or from the event whose cursor is `after`, to its end.

        With `follow=False`, only what has happened so far.
        """
        return events(self._connection.client, self.id, self._shape, after, follow=follow)

    async def _outcome(self, *, or_pause: bool) -> RunResult[OutputT]:
        just_started, self._just_started = self._just_started, False
        return await outcomes.outcome(
            self._connection, self.id, self._shape, or_pause=or_pause, just_started=just_started
        )
