"""Where one reply's tool calls stand. It follows from the transcript alone, so a run can be rebuilt from that."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from pydantic import Field

from bide.core.data import Data, digest, dump, meaning
from bide.core.errors import ConfigurationError
from bide.core.interrupts import Answer
from bide.core.messages import Doubts, Reply, ToolCall, ToolResult, ToolStatus, UserMessage
from bide.core.transcript import Conclusion, Entry, Item, Pause

APPROVAL_KEY = "bide:approval"
UNKNOWN_KEY = "bide:unknown"
CUT_OFF = ("length", "content_filter", "error")
"""The finish reasons of a reply that may be incomplete. Its calls never run."""


class Attempted(Data):
    """A call, with all that its tool needs to be entered again."""

    call: ToolCall
    shown: dict[str, Any] | None = None
    """The validated arguments that a person last saw."""
    edit: dict[str, Any] | None = None
    """Earlier edits, which `shown` includes."""
    new_edit: dict[str, Any] | None = None
    answers: dict[str, Any] | None = None
    reworded: dict[str, str] | None = None
    """For a question that quotes arguments which its approver changed: from the new wording to the answered key."""
    kept: dict[str, Any] | None = None
    emitted: list[str] | None = None
    """Digests of the items that earlier entries recorded."""

    @property
    def edits(self) -> dict[str, Any]:
        return {**(self.edit or {}), **(self.new_edit or {})}

    @property
    def edited(self) -> dict[str, Any]:
        """The model's arguments, with every edit."""
        return {**self.call.arguments, **self.edits}

    @property
    def settled(self) -> dict[str, Any]:
        """The arguments that must run exactly as they were shown."""
        return {name: value for name, value in (self.shown or {}).items() if name not in (self.new_edit or ())}

    def result(self, status: ToolStatus, content: str) -> ToolResult:
        if self.edits:
            content = f"[A person changed the arguments of this call to {dump(self.edits).decode()}.]\n{content}"
        return ToolResult(call_id=self.call.id, name=self.call.name, status=status, content=content)


class OpenCall(Data):
    """A call that has no result yet."""

    state: Attempted
    pause: Pause | None = None
    waiting: bool = False
    doubtful: bool = False
    """An earlier entry ended with an unknown outcome."""

    def paused(self, pause: Pause) -> None:
        state = self.state
        if not pause.edit_refused:
            # After an unknown outcome no worker reported, so the interrupt's arguments were never validated.
            shown = (state.settled or None) if pause.key == UNKNOWN_KEY else pause.interrupt.arguments
            state.edit, state.shown = state.edits or None, shown
        state.new_edit, state.kept = None, pause.kept
        if state.answers:
            state.answers.pop(pause.key, None)
        self.pause, self.waiting = pause, True
        self.doubtful |= pause.key == UNKNOWN_KEY

    def refused(self, answer: Answer) -> ToolResult:
        """The result after any answer but a yes."""
        if answer.outcome == "withdrawn":
            return self.state.result("cancelled", "The run was stopped while this call waited for an answer.")
        if answer.outcome == "expired":
            return self.state.result("rejected", "Rejected: nobody answered before the deadline.")
        return self.state.result("rejected", f"Rejected: {answer.reason}" if answer.reason else "Rejected by a person.")

    def answered(self, pause: Pause, answer: Answer) -> None:
        state, self.waiting = self.state, False
        if answer.outcome != "approved":
            return
        state.answers = {**(state.answers or {}), pause.key: answer.value}
        state.new_edit = answer.edit
        if answer.edit and pause.key != APPROVAL_KEY:  # What was approved is no longer what would run.
            state.answers.pop(APPROVAL_KEY, None)
        for wording, key in (state.reworded or {}).items():
            # That answer went with an edit, and its key still quotes the value that the approver did not accept.
            if key != pause.key and _reword(wording, pause.interrupt.arguments, answer.edit or {}) != wording:
                state.answers.pop(key, None)
                state.reworded = {new: old for new, old in (state.reworded or {}).items() if old != key}
        if answer.edit and (wording := _reword(pause.key, pause.interrupt.arguments, answer.edit)) != pause.key:
            state.reworded = {**(state.reworded or {}), wording: pause.key}


class Step(Data):
    """The last reply, and its calls that are still open."""

    replied: bool = False
    """No user message has come since."""
    made_calls: bool = False
    cut_off: bool = False
    conclusion: Conclusion | None = None
    open: dict[str, OpenCall] = Field(default_factory=dict)

    @classmethod
    def after(cls, entries: Sequence[Entry]) -> Self:
        step = cls()
        start = next((i for i in range(len(entries) - 1, -1, -1) if type(entries[i]) is Reply), len(entries))
        for entry in entries[start:]:
            step.apply(entry)
        return step

    @property
    def finished(self) -> bool:
        if not self.replied or self.open:
            return False
        return self.conclusion.error is None if self.conclusion else self.cut_off or not self.made_calls

    def apply(self, entry: Entry) -> None:
        if isinstance(entry, Reply):
            self.replied, self.conclusion, self.made_calls = True, None, bool(entry.tool_calls)
            self.cut_off = entry.finish_reason in CUT_OFF
            self.open = {call.id: OpenCall(state=Attempted(call=call)) for call in entry.tool_calls}
        elif isinstance(entry, ToolResult):
            self._call(entry.call_id)
            del self.open[entry.call_id]
        elif isinstance(entry, UserMessage):
            self.replied, self.conclusion = False, None
        elif isinstance(entry, Conclusion):
            self.conclusion = entry
        elif isinstance(entry, Pause):
            self._call(entry.call_id).paused(entry)
        elif isinstance(entry, Item) and (call := self.open.get(entry.call_id)):
            call.state.emitted = [*(call.state.emitted or ()), digest(entry.type, entry.data)]
        elif isinstance(entry, Answer):
            for call in self.open.values():
                if call.pause and call.pause.interrupt.id == entry.interrupt_id:
                    call.answered(call.pause, entry)

    def abandon(self, defaults: Mapping[str, Mapping[str, Any]]) -> list[ToolResult]:
        """Results for the open calls of a run that is gone. Any of them may have been approved and run since."""
        results = []
        for state in (call.state for call in self.open.values()):
            result = state.result("unknown", "The run that made this call was stopped, and its outcome is unknown.")
            result.doubts = doubts_about(state, defaults.get(state.call.name, {}))
            results.append(result)
        return results

    def _call(self, call_id: str) -> OpenCall:
        if call_id not in self.open:
            raise ConfigurationError(
                f"The prompts hold an entry for tool call {call_id!r}, which the reply before it did not make or which "
                "already has its result. Pass each prompt whole, as bide returned it."
            )
        return self.open[call_id]


def fingerprint(tool: str, arguments: Mapping[str, Any], defaults: Mapping[str, Any]) -> str:
    """The same for two calls that mean the same: 250 and 250.0, a default spelled out or left out."""
    given = {name: value for name, value in arguments.items() if name not in defaults or defaults[name] != value}
    return meaning(tool, given)


def doubts_about(state: Attempted, defaults: Mapping[str, Any]) -> Doubts | None:
    """Every form in which the model might repeat a call: as it wrote it, and as a person changed it."""
    call = state.call
    forms = (call.arguments, state.edited)
    return {call.key: sorted({fingerprint(call.name, form, defaults) for form in forms})} if call.key else None


def fold_doubts(doubts: Doubts, entries: Iterable[Entry]) -> Doubts:
    for entry in entries:
        if type(entry) is ToolResult and entry.doubts:
            doubts = dict(doubts)
            for key, marks in entry.doubts.items():
                if marks:
                    doubts[key] = sorted({*doubts.get(key, ()), *marks})
                else:
                    doubts.pop(key, None)
    return doubts


def _reword(question: str, shown: Mapping[str, Any], edit: Mapping[str, Any]) -> str:
    """The question with the approver's values in place of the old ones, which is what the tool will ask next."""
    swaps = {
        str(old): str(float(new) if type(old) is float and type(new) is int and abs(new) < 2**53 else new)
        for name, new in edit.items()
        if isinstance(old := shown.get(name), str | int | float) and str(old) and str(old) in question
    }
    if not swaps:
        return question
    choices = "|".join(map(re.escape, sorted(swaps, key=len, reverse=True)))
    return re.sub(rf"(?<![\w.])(?:{choices})(?!\w|\.\d)", lambda found: swaps[found[0]], question)
