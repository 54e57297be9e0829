"""One OpenTelemetry trace per run. Each case has its own process, since a tracer provider is set once and for all."""

import json
import os

from bide import Agent, ToolContext
from tests.endpoint import Call, Says, calls
from tests.site import note, until


def refund(ctx: ToolContext, order: str) -> str:
    ctx.ask("Sure?")
    return "private result"


def broken() -> str:
    raise OSError("private token")


def __getattr__(name):
    """`traced` is what a worker loads: the agents, once spans go to the site's notes."""
    if name != "traced":
        raise AttributeError(name)
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

    def write(span):
        note(span.to_json(indent=None))
        return ""

    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter(out=open(os.devnull, "w"), formatter=write)))  # noqa: SIM115
    trace.set_tracer_provider(provider)
    clerk = Agent("clerk", model="openai-chat:test", tools=[refund, broken])
    return Agent("boss", model="openai-chat:test", tools=[clerk])


def script(endpoint):
    both = Says(calls=[Call("refund", {"order": "private order"}), Call("broken")])
    endpoint.script(calls("clerk", message="private task"), both, "private reply", "Done.")


async def test_a_run_is_one_trace_across_a_pause_a_subagent_and_two_workers(site, endpoint):
    from opentelemetry.sdk.trace import TracerProvider

    script(endpoint)
    worker = await site.spawn("tests.test_tracing:traced")
    engine = await site.start()
    with TracerProvider().get_tracer("backend").start_as_current_span("request") as request:
        paused = await engine.run("boss", "private message", session="s1")
    worker.kill()
    await site.spawn("tests.test_tracing:traced")
    await engine.get(paused.run_id).resume(paused.interrupts[0].id)
    await engine.get(paused.run_id).result()

    spans = [json.loads(line) for line in site.notes]
    assert {each["context"]["trace_id"] for each in spans} == {f"0x{request.get_span_context().trace_id:032x}"}
    names = {each["context"]["span_id"]: each["name"] for each in spans}
    assert sorted((names.get(each["parent_id"], "request"), each["name"]) for each in spans) == [
        *[("invoke_agent boss", "chat test")] * 2,
        ("invoke_agent boss", "invoke_agent clerk"),
        *[("invoke_agent clerk", "chat test")] * 2,
        ("invoke_agent clerk", "execute_tool broken"),
        *[("invoke_agent clerk", "execute_tool refund")] * 2,
        ("request", "invoke_agent boss"),
    ]
    attributes = {each["name"]: each["attributes"] for each in spans}
    assert attributes["invoke_agent boss"]["gen_ai.conversation.id"] == "s1"
    assert attributes["execute_tool broken"]["error.type"] == "OSError"
    assert (attributes["chat test"]["gen_ai.provider.name"], attributes["chat test"]["gen_ai.usage.input_tokens"]) == (
        "openai",
        10,
    )
    assert "private" not in "".join(site.notes)


async def test_content_is_recorded_when_asked_for_and_exception_text_never(site, endpoint, monkeypatch):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "True")
    script(endpoint)
    await site.spawn("tests.test_tracing:traced")
    await (await site.start()).run("boss", "private message")
    await until(lambda: len(site.notes) == 6)
    assert [word in "".join(site.notes) for word in ("private message", "private order", "private token")] == [
        True,
        True,
        False,
    ]
