"""One run's user, who starts, answers, steers, cancels, retries and reads it, and remembers what bide replied."""

import asyncio
import random
from contextlib import aclosing
from dataclasses import dataclass
from datetime import UTC, datetime

from bide import (
    BideError,
    InterruptNotPendingError,
    ProviderError,
    RunConflictError,
    SessionBusyError,
    UnavailableError,
)


@dataclass
class Sent:
    """An answer. Its fate is "won", "lost", or "unsure" if an outage hid it."""

    by: str
    approves: bool
    amount: int
    value: int | None
    fate: str = "unsure"
    settled_at: datetime | None = None


async def patiently(request):
    """What a caller does when bide says that Temporal or the store is away."""
    while True:
        try:
            return await request()
        except UnavailableError as error:
            if error.run_id:  # The run itself failed with this.
                raise
            await asyncio.sleep(0.3)


class User:
    def __init__(self, engine, plan, seed):
        self.plan, self.steering = plan, f"note for {plan.id}"
        self.answers = {}
        """By interrupt id: the interrupt, and all that was sent for it."""
        self.read, self.rejoins = [], 0
        self.outcome = self.steered = None
        self.cancelled = self.retried = False
        self._engine, self._dice = engine, random.Random(f"{seed} {plan.id}")

    async def start(self):
        plan = self.plan
        options = {"id": plan.id, "session": plan.session, "if_busy": "queue", "stream": plan.streamed}
        self.run = await patiently(lambda: self._engine.start(plan.agent, plan.task.message, **options))

    async def attend(self):
        async with asyncio.TaskGroup() as self._tasks:
            if isinstance(self.plan.cancel, float):
                self._tasks.create_task(self._cancel(self.plan.cancel))
            if self.plan.steer is not None:
                self._tasks.create_task(self._steer())
            await self._see_it_end()
            if isinstance(self.outcome, ProviderError) and await self._retry():
                await self._see_it_end()

    async def _see_it_end(self):
        reading = self._tasks.create_task(self._read()) if self.plan.streamed else None
        try:
            while (result := await patiently(self.run.wait)).status == "interrupted":
                for interrupt in result.interrupts:
                    self._meet(interrupt)
                await asyncio.sleep(0.3)
            self.outcome = result
        except BideError as error:
            self.outcome = error
        if reading:
            await reading

    async def _retry(self):
        unsure = False
        while True:
            try:
                await self.run.retry()
            except UnavailableError:
                unsure = True
                await asyncio.sleep(0.3)
                continue
            except (RunConflictError, SessionBusyError):
                if unsure and (await patiently(self.run.state)).status != "failed":
                    break
                if not self.plan.session:
                    raise
                return False  # The next turn has taken the session.
            break
        self.retried = True
        return True

    async def _read(self):
        """Read to the end, leaving and rejoining at random."""
        while True:
            try:
                async with aclosing(self.run.events(after=self.read[-1].cursor if self.read else None)) as events:
                    async for event in events:
                        self.read.append(event)
                        if event.type == "interrupt":
                            self._meet(event.interrupt)
                        if event.type == "end":
                            return
                        if self._dice.random() < 0.15:
                            break
                    else:
                        return
            except UnavailableError:
                await asyncio.sleep(0.3)
            self.rejoins += 1

    async def _cancel(self, delay):
        await asyncio.sleep(delay)
        self.cancelled = True
        await patiently(self.run.cancel)

    async def _steer(self):
        await asyncio.sleep(self.plan.steer)
        try:
            await self.run.send(self.steering)
            self.steered = "accepted"
        except RunConflictError:
            self.steered = "refused"
        except UnavailableError:
            self.steered = "unsure"

    def _meet(self, interrupt):
        if interrupt.id in self.answers:
            return
        self.answers[interrupt.id] = interrupt, []
        if self.plan.cancel == "answering" and len(self.answers) == 1:
            self._tasks.create_task(self._cancel(self._dice.uniform(0, 0.05)))
        manner, delay = self.plan.jobs[interrupt.arguments["job"]].manner, 0
        if manner in ("ignore", "late") and interrupt.expires_at:
            if manner == "ignore":
                return
            delay = (interrupt.expires_at - datetime.now(UTC)).total_seconds() - self._dice.uniform(0, 0.15)
        ways = self._dice.sample(["approve", "edit", "reject"], 3) if manner == "race" else [manner]
        for way in ways:
            self._tasks.create_task(self._answer(interrupt, way, delay))

    async def _answer(self, interrupt, way, delay):
        await asyncio.sleep(delay)
        _, sent = self.answers[interrupt.id]
        edit = {"amount": self._dice.randint(1_000, 9_999)} if way == "edit" else {}
        value = self._dice.randrange(10**6) if interrupt.answer_schema else None

        async def send():
            answer = Sent(f"{way}-{len(sent)}", way != "reject", {**interrupt.arguments, **edit}["amount"], value)
            sent.append(answer)
            try:
                if answer.approves:
                    await self.run.resume(interrupt.id, value, arguments=edit, by=answer.by)
                else:
                    await self.run.reject(interrupt.id, by=answer.by)
                answer.fate = "won"
            except InterruptNotPendingError:
                answer.fate = "lost"
            answer.settled_at = datetime.now(UTC)

        await patiently(send)
