"""A conversation as an append-only list of entries, and the forms in which models and callers see it."""

import uuid
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from bide.core.data import Data
from bide.core.interrupts import Answer, Interrupt
from bide.core.messages import Content, Message, Part, Reply, Text, ToolResult, Turn, Usage, UserMessage, text_as_parts


class Item(Data):
    """Something that a tool added to the conversation. The model sees `content`."""

    role: Literal["item"] = "item"
    call_id: str
    type: str
    data: Any = None
    content: Content

    @cached_property
    def message(self) -> UserMessage:
        """Always the same object, since providers go by identity to reuse what they serialised."""
        return UserMessage(content=self.content)


class Pause(Data):
    """A call stopped to ask."""

    role: Literal["interrupt"] = "interrupt"
    call_id: str
    key: str
    interrupt: Interrupt
    kept: dict[str, Any] | None = None
    """What `ctx.once` has stored so far."""
    edit_refused: bool | None = None
    """The question is open again because its last answer's edit could not be used."""


class Conclusion(Data):
    """What became of a reply that was to hold the typed answer: its `output`, or an `error`."""

    role: Literal["output"] = "output"
    output: Any = None
    source: Any = None
    """The output as the model wrote it, where validation changed it."""
    error: Literal["OutputParseError", "OutputValidationError"] | None = None
    problem: str | None = None
    reply: str | None = None


class Compaction(Data):
    """From here on, the model is sent a shorter form of everything before. It replaces any earlier compaction."""

    role: Literal["compaction"] = "compaction"
    summary: str | None = None
    kept: int | None = None
    """How many of the last messages follow the summary. Counted from here, so that old prompts can be dropped."""
    old_results: int | None = None
    """The length to which tool results are cut, except those of the last reply."""
    last_results: int | None = None
    without_refused: bool | None = None
    """Leave out of earlier turns what the provider may refuse: attachments, and messages that it never answered."""
    usage: Usage | None = None


Entry = Annotated[
    UserMessage | Reply | ToolResult | Item | Pause | Answer | Conclusion | Compaction, Field(discriminator="role")
]


class Prompt(Data):
    """One turn: a user's message, and in `output` all that followed it. It survives a JSON round trip."""

    id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    timestamp: datetime = Field(default_factory=lambda: datetime.now(UTC))
    content: list[Part]
    output: list[Entry] = []

    @model_validator(mode="before")
    @classmethod
    def _is_a_turn(cls, fields: Any) -> Any:
        if not isinstance(fields, Mapping):
            return fields
        if fields.get("role", "user") != "user":
            raise ValueError("a prompt is a turn with content and output, not a role/content message")
        content = fields.get("content")
        return {**fields, "content": text_as_parts([content] if isinstance(content, str) else content)}

    def entries(self) -> list[Entry]:
        only = self.content[0] if len(self.content) == 1 else None
        content: Content = only.text if isinstance(only, Text) else self.content
        return [UserMessage(content=content, turn=Turn(id=self.id, timestamp=self.timestamp)), *self.output]


def prompts_of(entries: Iterable[Entry]) -> list[Prompt]:
    prompts: list[Prompt] = []
    for entry in entries:
        if type(entry) is UserMessage and entry.turn:
            prompts.append(Prompt.model_validate({**vars(entry.turn), "content": entry.content}))
        else:
            prompts[-1].output.append(entry)
    return prompts


def last_turn(entries: Sequence[Entry]) -> Sequence[Entry]:
    for index in range(len(entries) - 1, -1, -1):
        entry = entries[index]
        if type(entry) is UserMessage and entry.turn:
            return entries[index:]
    return entries


def conversation(entries: Iterable[Entry]) -> list[Message]:
    """The messages. Entries are in the order of events; here results follow their reply in call order, then items."""
    messages: list[Message] = []
    items: list[Item] = []
    replied = 0  # where the last reply is in `messages`

    def end_step() -> None:
        reply = messages[replied]
        if type(reply) is Reply and len(reply.tool_calls) > 1:
            order = {call.id: place for place, call in enumerate(reply.tool_calls)}
            messages[replied + 1 :] = sorted(
                messages[replied + 1 :], key=lambda each: order.get(getattr(each, "call_id", ""), len(order))
            )
            items.sort(key=lambda item: order.get(item.call_id, len(order)))
        if items:
            messages.extend(item.message for item in items)
            items.clear()

    for entry in entries:
        if type(entry) is ToolResult:
            messages.append(entry)
        elif type(entry) is Reply or type(entry) is UserMessage:
            if messages:
                end_step()
            replied = len(messages)
            messages.append(entry)
        elif type(entry) is Item:
            items.append(entry)
    if messages:
        end_step()
    return messages
