"""Follow a reply as it is written, by polling the heartbeat of its model call. Readers share the poll."""

import asyncio
import math
import time
from typing import Any

from temporalio.converter import ActivitySerializationContext

from bide.core.errors import RunNotFoundError
from bide.core.protocol import Beat, Draft
from bide.history.reader import History

_FASTEST_POLL = 0.02
_SLOWEST_POLL = 1.0
_POLLS_PER_SECOND = 200

_watches: dict[tuple[Any, ...], "Watch"] = {}


class Watch:
    """One pending model call."""

    def __init__(self, history: History, execution: str, call: ActivitySerializationContext) -> None:
        self.draft: Draft | None = None
        """The reply so far, back to where this watch came in."""
        self.asked = self.answered = 0
        """Polls sent, and the number of the one that `draft` is from."""
        self._history, self._execution, self._call = history, execution, call
        self._key = (history.client, execution, call.activity_id)
        self._readers: set[asyncio.Event] = set()
        self._task: asyncio.Task[None] | None = None

    def join(self, wake: asyncio.Event) -> "Watch":
        """The watch that is kept on this call, which from now on sets `wake` when it has news."""
        watch = _watches.setdefault(self._key, self)
        watch._readers.add(wake)
        if watch is self:
            self._task = asyncio.create_task(self._keep())
            self._task.add_done_callback(lambda _: self._wake())
        return watch

    async def leave(self, wake: asyncio.Event) -> None:
        self._readers.remove(wake)
        if self._task and not self._readers:
            del _watches[self._key]
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)

    def check(self) -> None:
        """Raise what stopped the polling, such as a codec's refusal."""
        if self._task and self._task.done():
            self._task.result()

    async def poll(self) -> bool:
        """False once the call is over, and the history has its outcome."""
        self.asked += 1
        try:
            pending = (await self._history.describe(self._execution)).pending_activities
        except RunNotFoundError:
            return False
        activity = next((each for each in pending if each.activity_id == self._call.activity_id), None)
        if activity is None:
            return False
        details = activity.heartbeat_details.payloads
        beat: Beat = await self._history.decode(details[0], Beat, self._call) if details else Beat()
        self.draft, self.answered = _joined(self.draft, beat.draft), self.asked
        return True

    async def _keep(self) -> None:
        """Keep pace with the worker's heartbeats, whose interval no client is told, and slow down in a silence."""
        before, changed_at, pace = self.draft, time.monotonic(), math.inf
        while await self.poll():
            self._wake()
            now = time.monotonic()
            if self.draft != before:
                pace = min(pace, now - changed_at) if before else pace
                before, changed_at = self.draft, now
            usual = pace / 4 if pace < math.inf else 0
            delay = max(_FASTEST_POLL, usual, (now - changed_at) / 10)
            await asyncio.sleep(max(min(delay, _SLOWEST_POLL), len(_watches) / _POLLS_PER_SECOND))

    def _wake(self) -> None:
        for wake in self._readers:
            wake.set()


def _joined(old: Draft | None, new: Draft | None) -> Draft | None:
    """A heartbeat holds only the end of a long reply. A slow reader needs what came before, and so does JSON."""
    if old and new and old.id == new.id:
        new.text_at, new.text = _spliced(old.text_at, old.text, new.text_at, new.text)
        new.output_at, new.output = _spliced(old.output_at, old.output, new.output_at, new.output)
    return new


def _spliced(old_at: int, old: str, new_at: int, new: str) -> tuple[int, str]:
    return (old_at, old[: new_at - old_at] + new) if old_at <= new_at <= old_at + len(old) else (new_at, new)
