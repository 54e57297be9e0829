"""What callers are given about a run."""

# Evaluating RunResult[...] makes pydantic build a class, which would slow the import.
from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime
from typing import Any, Generic, Literal

from typing_extensions import TypeVar

from bide.core.data import Data
from bide.core.interrupts import Interrupt
from bide.core.messages import FinishReason, Message, Reply, ToolResult, Usage
from bide.core.protocol import Snapshot
from bide.core.transcript import Entry, Prompt, conversation, last_turn, prompts_of

OutputT = TypeVar("OutputT", default=Any, covariant=True)

Status = Literal["running", "interrupted", "completed", "failed", "cancelled"]


class RunState(Data):
    """Where a run stands. It is `interrupted` whenever it has an open interrupt."""

    status: Status
    interrupts: list[Interrupt] = []


class RunInfo(Data):
    """A run in a listing."""

    id: str
    agent: str | None
    status: Status
    user_id: str | None
    labels: dict[str, str]
    started_at: datetime
    ended_at: datetime | None


class RunMetadata(Data):
    run_id: str
    model: str
    provider: str
    finish_reason: FinishReason | None
    usage: Usage
    """Summed over the run and its subagents."""
    duration_ms: float
    iterations: int
    streamed: bool


class RunResult(Data, Generic[OutputT]):
    """A run at its end, or at a pause. At a pause `output` is None."""

    status: Literal["completed", "interrupted"]
    content: str
    output: OutputT
    run_id: str
    messages: list[Message]
    """The whole conversation, earlier turns included."""
    prompt: Prompt
    tool_results: list[ToolResult]
    iterations: int
    interrupts: list[Interrupt]
    metadata: RunMetadata


def build_result(
    run_id: str, snapshot: Snapshot, entries: Sequence[Entry], output: Any, interrupts: list[Interrupt]
) -> RunResult[Any]:
    entries = [entry.model_copy() for entry in entries]  # The originals are cached, and the caller may edit these.
    turn = last_turn(entries)
    messages = conversation(turn)
    reply = next((each for each in reversed(messages) if isinstance(each, Reply)), None)
    return RunResult(
        status="interrupted" if interrupts else "completed",
        content=reply.content if reply else "",
        output=output,
        run_id=run_id,
        messages=conversation(entries[: len(entries) - len(turn)]) + messages,
        prompt=prompts_of(turn)[0],
        tool_results=[each for each in messages if isinstance(each, ToolResult)],
        iterations=snapshot.iterations,
        interrupts=interrupts,
        metadata=RunMetadata(
            run_id=run_id,
            model=reply.model if reply else "",
            provider=reply.provider if reply else "",
            finish_reason=reply.finish_reason if reply else None,
            usage=snapshot.usage,
            duration_ms=(snapshot.at - snapshot.started_at).total_seconds() * 1000,
            iterations=snapshot.iterations,
            streamed=snapshot.streamed,
        ),
    )
