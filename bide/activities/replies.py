"""Decide what a reply amounts to: an answer, calls to run, or calls that get an error without running."""

from bide.agents.output import conclude
from bide.agents.schemas import Shape
from bide.core.data import clip
from bide.core.limits import MAX_CALLS_PER_REPLY, MAX_JSON_DEPTH
from bide.core.messages import Reply, ToolCall, ToolResult
from bide.core.protocol import FINAL_ANSWER, Pinned
from bide.core.step import CUT_OFF
from bide.core.transcript import Conclusion, Entry


def review(reply: Reply, pinned: Pinned, shape: Shape | None) -> list[Entry]:
    """The entries that a reply adds to the transcript, itself first."""
    if len({call.id for call in reply.tool_calls}) < len(reply.tool_calls):
        calls = [call.model_copy(update={"id": f"{call.id}_{i}"}) for i, call in enumerate(reply.tool_calls)]
        reply = reply.model_copy(update={"tool_calls": calls})
    # After a deploy that removed the output type, any JSON will do.
    conclusion = pinned.output and conclude(pinned.output, shape or Shape(object, "Any"), reply)
    entries: list[Entry] = [reply]
    for call in reply.tool_calls:
        if call.name == FINAL_ANSWER and conclusion and pinned.output and pinned.output.mode == "tool":
            entries.append(_verdict(call, conclusion))
        elif objection := _objection(call, reply, pinned):
            entries.append(ToolResult(call_id=call.id, name=call.name, status="error", content=objection))
    return [*entries, conclusion] if conclusion else entries


def _verdict(call: ToolCall, conclusion: Conclusion) -> ToolResult:
    if conclusion.error is None:
        return ToolResult(call_id=call.id, name=call.name, content="Accepted.")
    content = f"Not accepted. {conclusion.problem} Call {FINAL_ANSWER} again."
    return ToolResult(call_id=call.id, name=call.name, status="error", content=content)


def _objection(call: ToolCall, reply: Reply, pinned: Pinned) -> str | None:
    if reply.finish_reason in CUT_OFF:
        return f"Not run: the reply was cut off ({reply.finish_reason}), so the call may be incomplete."
    if len(reply.tool_calls) > MAX_CALLS_PER_REPLY:
        return f"Not run: one reply may make at most {MAX_CALLS_PER_REPLY} calls. Make fewer at a time."
    if call.name not in pinned.tools:
        return f"There is no tool {clip(call.name, 100)!r}. The tools are: {clip(', '.join(pinned.tools), 2_000)}."
    if call.malformed is not None:
        rule = f"the arguments must be one JSON object, at most {MAX_JSON_DEPTH} levels deep"
        return f"Not run: {rule}, and they were: {clip(call.malformed, 500)}"
    message = call.arguments.get("message")
    if pinned.tools[call.name].subagent and not (len(call.arguments) == 1 and isinstance(message, str) and message):
        return 'Not run: the arguments must be {"message": "the whole task"}.'
    return None
