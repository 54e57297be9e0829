"""OpenTelemetry spans in the GenAI conventions. A run pins its span's context, so its trace survives pauses."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from bide.agents.context import ToolInterrupt
from bide.agents.middleware import Middleware, ModelCall, Next, ToolUse
from bide.core.messages import Message, Reply, ToolResult, text_of

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


def current_trace() -> str | None:
    """The W3C traceparent of the current span."""
    if not _may_trace():
        return None
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    carrier: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(carrier)
    return carrier.get("traceparent")


def open_trace(parent: str | None, agent: str, run_id: str, session: str | None) -> str | None:
    """Emit a run's `invoke_agent` span. It ends at once, since no process may live as long as the run."""
    if not _may_trace():
        return parent
    attributes = {"gen_ai.agent.name": agent, "gen_ai.conversation.id": session or run_id, "bide.run.id": run_id}
    with _span(parent, "invoke_agent", agent, attributes):
        return current_trace()


def traced(trace: str | None, call_id: str = "") -> list[Middleware]:
    """Middleware that makes a span of each call, under the run's."""
    return [partial(_trace_call, trace, call_id)] if trace and _may_trace() else []


def _may_trace() -> bool:
    """A process that has not imported OpenTelemetry has set up no tracing, and should pay nothing for it."""
    return "opentelemetry.trace" in sys.modules


async def _trace_call(trace: str, call_id: str, call: ModelCall | ToolUse, following: Next) -> Any:
    capture = os.environ.get(_CONTENT, "").strip().lower() in ("true", "span_only", "span_and_event")
    if isinstance(call, ToolUse):
        return await _trace_tool(trace, call_id, call, following, capture)
    return await _trace_model(trace, call, following, capture)


async def _trace_tool(trace: str, call_id: str, call: ToolUse, following: Next, capture: bool) -> Any:
    attributes = {
        "gen_ai.agent.name": call.agent,
        "gen_ai.tool.name": call.name,
        "gen_ai.tool.call.id": call_id,
        "gen_ai.tool.type": "function",
    }
    with _span(trace, "execute_tool", call.name, attributes) as span:
        if capture:
            span.set_attribute("gen_ai.tool.call.arguments", _json(call.arguments))
        result = await following(call)
        if capture:
            span.set_attribute("gen_ai.tool.call.result", _json(result))
        return result


async def _trace_model(trace: str, call: ModelCall, following: Next, capture: bool) -> Any:
    attributes = {
        "gen_ai.agent.name": call.agent,
        "gen_ai.provider.name": call.model.provider.removesuffix("-chat"),
        "gen_ai.request.model": call.model.id,
    }
    with _span(trace, "chat", call.model.id, attributes) as span:
        if capture:
            span.set_attribute("gen_ai.system_instructions", _json([{"type": "text", "content": call.instructions}]))
            span.set_attribute("gen_ai.input.messages", _json(list(map(_message, call.messages))))
        reply = await following(call)
        if isinstance(reply, Reply):
            span.set_attribute("gen_ai.response.model", reply.model)
            span.set_attribute("gen_ai.response.finish_reasons", [reply.finish_reason])
            span.set_attribute("gen_ai.usage.input_tokens", reply.usage.prompt_tokens)
            span.set_attribute("gen_ai.usage.output_tokens", reply.usage.completion_tokens)
            span.set_attribute("gen_ai.usage.cache_read.input_tokens", reply.usage.cached_tokens)
            if capture:
                output = _message(reply) | {"finish_reason": reply.finish_reason}
                span.set_attribute("gen_ai.output.messages", _json([output]))
        return reply


@contextmanager
def _span(parent: str | None, operation: str, subject: str, attributes: dict[str, str]) -> Iterator["Span"]:
    from opentelemetry.trace import SpanKind, StatusCode, get_tracer
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    with get_tracer("bide").start_as_current_span(
        f"{operation} {subject}",
        context=TraceContextTextMapPropagator().extract({"traceparent": parent} if parent else {}),
        kind=SpanKind.CLIENT if operation == "chat" else SpanKind.INTERNAL,
        attributes={"gen_ai.operation.name": operation, **attributes},
        # An exception's text may hold a credential, so only its type is recorded.
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        try:
            yield span
        except ToolInterrupt:
            span.set_attribute("bide.interrupted", True)
            raise
        except BaseException as error:
            span.set_attribute("error.type", type(error).__name__)
            span.set_status(StatusCode.ERROR)
            raise


def _message(message: Message) -> dict[str, Any]:
    if isinstance(message, ToolResult):
        response = {"type": "tool_call_response", "id": message.call_id, "response": message.content}
        return {"role": "tool", "parts": [response]}
    parts: list[dict[str, Any]] = [{"type": "text", "content": text_of(message.content)}] if message.content else []
    for call in message.tool_calls if isinstance(message, Reply) else ():
        parts.append({"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments})
    return {"role": message.role, "parts": parts}


def _json(value: Any) -> str:
    try:
        return to_json(value).decode()
    except Exception:
        return f"<{type(value).__name__}>"  # Tracing must never be what fails a call.
