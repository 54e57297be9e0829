"""The engine as one caller may use it. Routes reach runs only through here."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import Depends, Request
from fastapi.concurrency import run_in_threadpool

from bide.client.engine import Engine
from bide.client.listing import Listing, run_info
from bide.client.run import Run
from bide.core.errors import BideError, ConfigurationError
from bide.core.interrupts import AnswerSignal, Interrupt
from bide.core.results import RunInfo
from bide.core.transcript import Pause
from bide.history.reader import History
from bide.history.requests import not_found
from bide.web.access import OPTIONS, Access, ForbiddenError, NotAuthenticatedError
from bide.web.bodies import OpenInterrupt, Started, StartRequest


@dataclass(frozen=True)
class Caller:
    engine: Engine
    access: Access

    async def find(self, run_id: str) -> tuple[Run, RunInfo]:
        """A run outside the caller's scope gives the very error that a missing one does."""
        run = self.engine.get(run_id)
        info = await run_info(self.engine.client, run.id)
        if not self.access.sees(info):
            raise not_found(run.id)
        return run, info

    async def to_manage(self, run_id: str) -> Run:
        run, _ = await self.find(run_id)
        if not self.access.manage:
            raise ForbiddenError("You may not cancel, retry or send messages to runs.")
        return run

    async def to_answer(self, run_id: str, interrupt_id: str, edit: Mapping[str, Any] | None = None) -> Run:
        run, _ = await self.find(run_id)
        if self.access.answer is False:
            raise ForbiddenError("You may not answer interrupts.")
        if self.access.answer is not True:
            await self._apply_rule(run, interrupt_id.strip(), edit)
        return run

    def listing(self, agent: str | None, user_id: str | None, labels: Mapping[str, str]) -> Listing:
        return Listing(self.engine.connection, agent, *self.access.within(user_id, labels))

    async def shown(self, interrupts: list[Interrupt]) -> list[OpenInterrupt]:
        return [OpenInterrupt(**vars(each), can_answer=await self.access.may_answer(each)) for each in interrupts]

    async def start(self, request: StartRequest) -> Started:
        access = self.access
        if access.start is not True and request.agent not in (access.start or ()):
            raise ForbiddenError(f"You may not start agent {request.agent!r}.")
        for option in OPTIONS:
            if getattr(request, option) is not None and option not in access.may_set:
                raise ForbiddenError(f"You may not set {option}. Leave it out.")
        if request.if_busy == "replace" and not access.manage:
            raise ForbiddenError('You may not cancel runs, which if_busy="replace" does.')
        last_turn = request.prompts[-1].output if request.prompts and not request.message else []
        # A pause names the run and the interrupt that it came from, and these might be anyone's.
        if not access.all_runs and any(isinstance(entry, Pause) for entry in last_turn):
            raise ForbiddenError("You may not rebuild a paused run. Answer the original, or add a message.")
        user_id, labels = access.within(request.user_id, request.labels or {})
        session = request.session and access.scoped(request.session)
        run = await self.engine.start(
            request.agent,
            request.message,
            id=request.id and access.scoped(request.id),
            session=session,
            if_busy=request.if_busy,
            stream=request.stream,
            user_id=user_id,
            labels=labels or None,
            context=access.context if request.context is None else request.context,
            model=request.model,
            params=request.params,
            prompts=request.prompts,
        )
        return Started(id=run.id, session=session)

    async def _apply_rule(self, run: Run, interrupt_id: str, edit: Mapping[str, Any] | None) -> None:
        ledger = (await History(self.engine.client, run.id).record()).ledger
        # This raises unless it is open now. One that opened a moment later would have met no rule.
        ledger.judge("rejected", AnswerSignal(interrupt_id=interrupt_id), datetime.now(UTC))
        interrupt = ledger.open[interrupt_id]
        if not await self.access.may_answer(interrupt):
            raise ForbiddenError("You may not answer this interrupt.")
        edited = interrupt.model_copy(update={"arguments": {**interrupt.arguments, **(edit or {})}})
        if edit and not await self.access.may_answer(edited):
            raise ForbiddenError("You may not approve the call with those arguments. It is still open.")


@contextmanager
def no_fault_of_theirs() -> Iterator[None]:
    """In here a ConfigurationError is about the backend's store, codec or `authorize`, so it is a 500, not a 422."""
    try:
        yield
    except ConfigurationError as error:
        raise BideError(str(error)) from error


async def identify(request: Request) -> Caller:
    with no_fault_of_theirs():
        # In a thread, since a plain function may well ask a database.
        access = await run_in_threadpool(request.app.state.authorize, request)
        access = await access if inspect.isawaitable(access) else access
    if access is None:
        raise NotAuthenticatedError("You are not signed in.")
    if not isinstance(access, Access):
        raise TypeError(f"authorize must return a bide.web.Access or None, and returned a {type(access).__name__}.")
    return Caller(request.app.state.engine, access)


Identified = Annotated[Caller, Depends(identify)]
