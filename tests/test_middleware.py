"""Middleware sees, changes, answers or stops each model call and tool call."""

from dataclasses import replace

import pytest

from bide import Agent, BideError, ProviderError, Reply, ToolContext, ToolError, tool
from tests.endpoint import Raw, calls


def double(n: int):
    return 2 * n


@pytest.fixture
def run_with(site, endpoint):
    async def run_with(*middleware, tools=(double,), **options):
        agent = Agent("a", model=endpoint.model(), instructions="Be brief.", tools=tools, middleware=middleware)
        return await (await site.start(agent)).start(agent, "Go", **options)

    endpoint.script(calls("double", n=2), "Done.")
    return run_with


async def test_the_first_in_the_list_is_the_outermost(run_with):
    log = []

    def layer(label):
        async def middleware(call, next):
            log.append(f"{label}>{call.name}")
            outcome = await next(call)
            log.append(f"{label}<")
            return outcome

        return middleware

    await (await run_with(layer("a"), layer("b"))).result()

    names = ["openai-chat:test", "double", "openai-chat:test"]
    assert log == [line for name in names for line in (f"a>{name}", f"b>{name}", "b<", "a<")]


async def test_a_changed_request_goes_out_and_leaves_the_transcript_alone(run_with, endpoint):
    async def steer(call, next):
        if call.kind == "tool":
            return await next(replace(call, arguments={"n": call.arguments["n"] + 1})) * 10
        call.messages[0] = call.messages[0].model_copy(update={"content": f"Go, {call.user_id}"})
        call.instructions += f" Plan: {call.context}."
        call.params["temperature"] = 0.5
        reply = await next(replace(call, model=endpoint.model("openai")))
        return reply.model_copy(update={"content": reply.content.upper()})

    result = await (await run_with(steer, user_id="u7", context="gold")).result()

    last = endpoint.requests[-1]
    assert (last.api, last.instructions, last.body["temperature"]) == ("openai", "Be brief. Plan: gold.", 0.5)
    assert last.transcript == [("user", "Go, u7"), ("assistant", "double(n=2)"), ("tool", "60")]
    assert (result.messages[0].content, result.content) == ("Go", "DONE.")


async def test_middleware_can_answer_in_place_of_the_model_and_the_tool(run_with, endpoint):
    async def cached(call, next):
        if call.kind == "tool":
            return "from the cache"
        if len(call.messages) == 1:
            return Reply(tool_calls=[{"id": "c", "name": "double", "arguments": {"n": 1}}])
        return Reply(content=call.messages[-1].content)

    assert (await (await run_with(cached)).result()).content == "from the cache"
    assert endpoint.requests == []


async def test_it_runs_once_per_attempt_and_sees_the_providers_error(run_with, endpoint):
    statuses = []

    async def watch(call, next):
        try:
            return await next(call)
        except ProviderError as error:
            statuses.append(error.status)
            raise

    endpoint.script(Raw(503, "busy", {"retry-after": "0"}), "Done.")
    assert (await (await run_with(watch)).result()).content == "Done."
    assert statuses == [503]


@pytest.mark.parametrize(
    ("raised", "message"),
    [
        (BideError("Over quota."), r"^Over quota\.$"),
        (KeyError("canary"), "middleware.* raised KeyError"),
        (None, "must return the reply"),
    ],
)
async def test_raising_around_a_model_call_fails_the_run_at_once(run_with, site, raised, message):
    entered = []

    async def guard(call, next):
        entered.append(call.kind)
        if raised:
            raise raised

    with pytest.raises(BideError, match=message):
        await (await run_with(guard)).result()
    assert entered == ["model"]
    assert b"canary" not in await site.recorded()


@pytest.mark.parametrize(
    ("raised", "told"), [(ToolError("Not allowed."), "Not allowed."), (KeyError("canary"), "The tool raised KeyError.")]
)
async def test_raising_around_a_tool_call_is_that_calls_result(run_with, raised, told):
    async def guard(call, next):
        if call.kind == "tool":
            raise raised
        return await next(call)

    [result] = (await (await run_with(guard)).result()).tool_results
    assert (result.status, result.content[: len(told)]) == ("error", told)


async def test_it_comes_after_approval_and_can_ask_a_question_of_its_own(run_with):
    entered = []

    async def second_opinion(call, next):
        if call.kind == "tool":
            entered.append(call.arguments)
            call.ctx.ask("Really?")
        return await next(call)

    run = await run_with(second_opinion, tools=[tool(double, approval=True)])
    await run.resume((await run.wait()).interrupts[0].id, arguments={"n": 3})
    [question] = (await run.wait()).interrupts
    assert (question.reason, entered) == ("Really?", [{"n": 3}])
    await run.resume(question.id)
    assert (await run.result()).tool_results[0].content.endswith("6")


async def test_a_forgotten_await_still_makes_the_call(run_with):
    async def careless(call, next):
        return next(call)

    result = await (await run_with(careless, lambda call, next: next(call))).result()
    assert (result.tool_results[0].content, result.content) == ("4", "Done.")


async def test_middleware_keeps_a_value_across_its_question_though_the_tool_is_sync(run_with):
    tickets = []

    async def ticketed(call, next):
        if call.kind == "tool":
            await call.ctx.once("ticket", lambda: tickets.append("T-1"))
            call.ctx.ask("Go on?")
        return await next(call)

    run = await run_with(ticketed)
    paused = await run.wait()
    assert paused.tool_results == []
    await run.resume(paused.interrupts[0].id)
    assert ((await run.result()).tool_results[0].content, tickets) == ("4", ["T-1"])


async def test_what_middleware_or_instructions_do_to_the_context_stays_with_them(site, endpoint):
    async def sign(call, next):
        if call.kind == "model":
            call.context["token"] = "canary"
        return await next(call)

    def peek(ctx: ToolContext):
        return ctx.context

    endpoint.script(calls("peek"), "Done.")
    agent = Agent("a", model=endpoint.model(), instructions=lambda c: c.pop("tone"), tools=[peek], middleware=[sign])
    result = await (await site.start(agent)).run(agent, "Go", context={"tone": "Be brief."})
    assert result.tool_results[0].content == '{"tone":"Be brief."}'
