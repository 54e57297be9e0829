"""Put what one agent wrote and did into events, leaving out what the reader has had."""

import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from pydantic_core import from_json

from bide.client.cursors import Place, Shown
from bide.core import events
from bide.core.events import Event
from bide.core.messages import Reply, ToolResult
from bide.core.protocol import FINAL_ANSWER, Draft
from bide.core.transcript import Compaction, Conclusion, Entry, Item

_JSON_START = re.compile(r"[{\[]")


class Teller:
    """Each method moves `place` past an event before it yields that event, so the place is always the cursor."""

    def __init__(self, place: Place, run_id: str, subagent: str | None) -> None:
        self.source: dict[str, Any] = {"agent": "?", "run_id": run_id, "subagent": subagent}
        self.reply_id = ""
        self._place, self._counted = place, 0

    def recorded(self, news: Iterable[Event | Reply]) -> Iterator[Event]:
        """What one history event holds. A reply's text is not counted, since readers have had different parts of it."""
        self._counted = 0
        for each in news:
            if isinstance(each, Reply):
                yield from self._finish(each.content)
            else:
                yield from self.counted(each)

    def counted(self, event: Event) -> Iterator[Event]:
        """One more event for the same history event."""
        self._counted += 1
        if self._counted > self._place.told:
            self._place.told = self._counted
            yield event

    def news(self, entries: Sequence[Entry]) -> Iterator[Event | Reply]:
        # An accepted final_answer is the output, and no call that anybody made or waits for.
        accepted = any(isinstance(each, Conclusion) and not each.error for each in entries)
        results = (each for each in entries if isinstance(each, ToolResult))
        hidden = {each.call_id for each in results if accepted and each.name == FINAL_ANSWER}
        for entry in entries:
            if isinstance(entry, Reply):
                yield entry
                for call in (each for each in entry.tool_calls if each.id not in hidden):
                    yield events.ToolCallEvent(call_id=call.id, name=call.name, arguments=call.arguments, **self.source)
            elif isinstance(entry, ToolResult) and entry.call_id not in hidden:
                yield events.ToolResultEvent(**entry.model_dump(exclude={"role", "doubts"}), **self.source)
            elif isinstance(entry, Item):
                yield events.ItemEvent(
                    call_id=entry.call_id, item_type=entry.type, data=entry.data, content=entry.content, **self.source
                )
            elif isinstance(entry, Conclusion) and not entry.error:
                yield events.OutputEvent(output=entry.output, final=True, reply_id=self.reply_id, **self.source)
            elif isinstance(entry, Compaction):
                cut = min((each for each in (entry.old_results, entry.last_results) if each is not None), default=None)
                yield events.CompactionEvent(summary=entry.summary, results_cut_to=cut, **self.source)

    def drafted(self, draft: Draft | None) -> Iterator[Event]:
        """What is new in the reply in progress. With no draft, there is no such reply any more."""
        place, number = self._place, zlib.crc32(draft.id.encode()) if draft else None
        if place.shown and place.shown.draft != number:
            place.shown = Shown()
            yield events.RestartEvent(reply_id=self.reply_id, **self.source)
        if draft is None or number is None:
            return
        place.shown = replace(place.shown, draft=number)
        if draft.text_at <= place.shown.text:
            yield from self._text(draft.text[place.shown.text - draft.text_at :])
        if not draft.output_at and len(draft.output) > place.shown.output:
            output = _partial(draft.output, draft.wrapped)
            if output and output != _partial(draft.output[: place.shown.output], draft.wrapped):
                place.shown = replace(place.shown, output=len(draft.output))
                yield events.OutputEvent(output=output, reply_id=self.reply_id, **self.source)

    def _finish(self, content: str) -> Iterator[Event]:
        shown = self._place.shown
        if len(content) < shown.text or _crc(content[: shown.text]) != shown.crc:
            yield from self.drafted(None)
        yield from self._text(content[self._place.shown.text :])

    def _text(self, piece: str) -> Iterator[Event]:
        if piece:
            shown = self._place.shown
            self._place.shown = replace(shown, text=shown.text + len(piece), crc=_crc(piece, shown.crc))
            yield events.TextEvent(text=piece, reply_id=self.reply_id, **self.source)


def _crc(text: str, before: int = 0) -> int:
    return zlib.crc32(text.encode(errors="replace"), before)


def _partial(written: str, wrapped: bool) -> Any:
    """The value that unfinished JSON stands for so far. Prose or a fence may come before it."""
    start = _JSON_START.search(written)
    try:
        value = start and from_json(written[start.start() :], allow_partial="trailing-strings", allow_inf_nan=False)
    except ValueError:
        return None
    return value.get("value") if wrapped and isinstance(value, dict) and value.keys() <= {"value"} else value
