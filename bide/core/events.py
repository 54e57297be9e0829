"""What a reader of a run is told, in order."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from bide.core.data import Data
from bide.core.interrupts import Answer, Interrupt, Outcome
from bide.core.messages import Content, ToolStatus, Usage


class _Event(Data):
    agent: str
    run_id: str
    """The root run."""
    cursor: str = ""
    """For `after=`. Empty in an event that `notify` gets."""
    subagent: str | None = None
    """The Workflow ID of the subagent that this comes from. It tells parallel calls of one agent apart."""


class _ReplyEvent(_Event):
    reply_id: str = ""
    """The same for all events of one reply, and of its failed attempts."""


class TextEvent(_ReplyEvent):
    """A new piece of a reply."""

    type: Literal["text"] = "text"
    text: str


class OutputEvent(_ReplyEvent):
    """The typed answer so far, as plain JSON. Only one that is `final` has been validated."""

    type: Literal["output"] = "output"
    output: Any = None
    final: bool = False


class RestartEvent(_ReplyEvent):
    """Discard the text and output given so far under this `reply_id`: they are not what the run kept."""

    type: Literal["restart"] = "restart"


class ToolCallEvent(_Event):
    type: Literal["tool_call"] = "tool_call"
    call_id: str
    name: str
    arguments: dict[str, Any]


class ToolResultEvent(_Event):
    type: Literal["tool_result"] = "tool_result"
    call_id: str
    name: str
    status: ToolStatus
    content: str


class ItemEvent(_Event):
    type: Literal["item"] = "item"
    call_id: str
    item_type: str
    data: Any = None
    content: Content


class InterruptEvent(_Event):
    type: Literal["interrupt"] = "interrupt"
    interrupt: Interrupt


class AnswerEvent(_Event):
    """Who decided what. `shown` are the arguments that they saw, and `arguments` those to run, if approved."""

    type: Literal["answer"] = "answer"
    interrupt_id: str
    tool: str
    outcome: Outcome
    at: datetime
    by: str | None = None
    value: Any = None
    reason: str | None = None
    shown: dict[str, Any]
    arguments: dict[str, Any] | None = None

    @classmethod
    def of(cls, interrupt: Interrupt, answer: Answer, subagent: str | None = None) -> Self:
        return cls(
            agent=interrupt.agent,
            run_id=interrupt.run_id,
            subagent=subagent,
            tool=interrupt.tool,
            shown=interrupt.arguments,
            arguments={**interrupt.arguments, **(answer.edit or {})} if answer.outcome == "approved" else None,
            **answer.model_dump(exclude={"role", "edit"}),
        )


class MessageEvent(_Event):
    """The run accepted a message from `send`. The model gets it with its next call."""

    type: Literal["message"] = "message"
    content: Content


class CompactionEvent(_Event):
    """The model now gets a shortened conversation. The transcript stays whole."""

    type: Literal["compaction"] = "compaction"
    summary: str | None = None
    results_cut_to: int | None = None


class EndEvent(_Event):
    """The root run's last event. `output` is an instance where the reader knows its type, as in a result."""

    type: Literal["end"] = "end"
    status: Literal["completed", "failed", "cancelled"]
    content: str = ""
    output: Any = None
    usage: Usage | None = None
    error: str | None = None


Event = Annotated[
    TextEvent
    | OutputEvent
    | RestartEvent
    | ToolCallEvent
    | ToolResultEvent
    | ItemEvent
    | InterruptEvent
    | AnswerEvent
    | MessageEvent
    | CompactionEvent
    | EndEvent,
    Field(discriminator="type"),
]
