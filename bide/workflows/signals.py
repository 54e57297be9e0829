"""Take a run's signals, which may hold anything, and pass each that makes sense to the part that it is for."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pydantic import ValidationError
from temporalio import workflow
from temporalio.common import RawValue

from bide.core.interrupts import SIGNALS, Answer
from bide.core.journal import Journal
from bide.core.messages import Content, UserMessage
from bide.core.protocol import Bulletin, Sent
from bide.core.unreadable import store_of, why_unreadable
from bide.workflows.board import Board
from bide.workflows.dispatch import Dispatcher
from bide.workflows.inbox import Inbox
from bide.workflows.subagents import Subagents


class Signals:
    def __init__(
        self, journal: Journal, dispatcher: Dispatcher, board: Board, inbox: Inbox, subagents: Subagents
    ) -> None:
        self.messages: list[Content] = []
        """Accepted from `send`, and not yet in the transcript."""
        self._journal, self._dispatcher, self._board = journal, dispatcher, board
        self._inbox, self._subagents = inbox, subagents
        self._count = 0

    def take(self, name: str, args: Sequence[Any]) -> None:
        """A malformed signal is ignored."""
        self._dispatcher.events += 4
        self._inbox.changed.set()
        if len(args) != 1 or not self._can_read(payload := args[0]):
            return
        self._journal.bytes_written += len(payload.payload.data if isinstance(payload, RawValue) else ascii(payload))
        with suppress(ValidationError):
            if name in SIGNALS:
                self._inbox.receive(SIGNALS[name], payload)
            elif name == "send" and not self._board.closing:
                self.messages.append(Sent.model_validate(payload).message)
            elif name == "bulletin":
                self._subagents.hear(Bulletin.model_validate(payload))
                self._board.spent()
            elif name == "verdict" and self._journal.start.parent:
                self._inbox.decide(Answer.model_validate(payload))

    def deliver_messages(self) -> None:
        for content in self.messages:
            self._journal.append(UserMessage(content=content))
        self.messages.clear()

    def _can_read(self, payload: Any) -> bool:
        """False for a stranger's signal. One that this worker should be able to read fails the task, for another's."""
        self._count += 1
        unreadable, pinned = why_unreadable(payload), self._journal.pinned
        stray = unreadable and not (pinned and store_of(payload) == pinned.store)
        # The marker keeps it ignored in a replay on a worker that could read it.
        if (stray or workflow.unsafe.is_replaying()) and workflow.patched(f"unreadable-{self._count}"):
            workflow.logger.warning("Ignored a signal that cannot be read here. Check its sender's codec and store.")
            self._inbox.restate()
            return False
        if unreadable:
            raise unreadable
        return True
