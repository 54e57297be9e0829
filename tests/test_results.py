"""The result object says what happened in a run, the same on every API and to every client."""

import asyncio

import pytest

from bide import Agent, RunResult, tool
from tests.endpoint import APIS, Call, Says, calls


@pytest.mark.parametrize("api", APIS)
async def test_a_result_holds_the_answer_the_steps_and_the_cost(site, endpoint, api):
    second_is_done = asyncio.Event()

    async def first():
        await second_is_done.wait()
        return {"stock": 3}

    async def second():
        second_is_done.set()
        return "ok"

    endpoint.script(Says("Checking.", [Call("first"), Call("second")], usage=(100, 20)), Says("Three.", usage=(130, 2)))
    engine = await site.start(Agent("a", model=endpoint.model(api, id="m1"), tools=[first, second]))
    result = await engine.run("a", "How many?", id="r1")

    assert (result.status, result.content, result.output, result.run_id) == ("completed", "Three.", None, "r1")
    assert (result.iterations, result.interrupts) == (2, [])
    assert [(each.role, each.content) for each in result.messages] == [
        ("user", "How many?"),
        ("assistant", "Checking."),
        ("tool", '{"stock":3}'),
        ("tool", "ok"),
        ("assistant", "Three."),
    ]
    assert result.tool_results == result.messages[2:4]
    assert result.prompt.content[0].text == "How many?"
    assert result.metadata.duration_ms > 0
    assert result.metadata.model_dump(exclude={"duration_ms"}, exclude_defaults=True) == {
        "run_id": "r1",
        "model": "m1",
        "provider": api,
        "finish_reason": "stop",
        "usage": {"prompt_tokens": 230, "completion_tokens": 22, "total_tokens": 252},
        "iterations": 2,
        "streamed": False,
    }
    assert await (await site.start()).get("r1").result() == result
    assert RunResult.model_validate_json(result.model_dump_json()) == result


@pytest.mark.parametrize("api", APIS)
async def test_a_reply_that_stops_short_completes_the_run_and_says_why(site, endpoint, api):
    ran = []
    engine = await site.start(Agent("a", model=endpoint.model(api), tools={"pay": lambda: ran.append("pay")}))
    for finish in ("length", "content_filter"):
        endpoint.script(Says("I wil", [Call("pay")], finish=finish))
        result = await engine.run("a", "Pay", stream=True)

        assert (result.status, result.content, result.metadata.finish_reason) == ("completed", "I wil", finish)
        assert [each.status for each in result.tool_results] == ["error"]
        assert result.metadata.streamed
    assert ran == []


async def test_a_paused_result_holds_what_is_done_so_far(site, endpoint):
    endpoint.script(Says("One moment.", [Call("pay"), Call("look")]))
    tools = {"pay": tool(lambda: "paid", approval=True), "look": lambda: "seen"}
    result = await (await site.start(Agent("a", model=endpoint.model(), tools=tools))).run("a", "Pay")

    assert (result.status, result.content, result.metadata.finish_reason) == ("interrupted", "One moment.", "tool_use")
    assert [each.tool for each in result.interrupts] == ["pay"]
    assert [each.content for each in result.tool_results] == ["seen"]


async def test_a_subagent_adds_to_the_usage_and_has_its_own_output_type(site, endpoint):
    endpoint.script(calls("counter", message="Count"), calls("final_answer", value=3), calls("final_answer", value="3"))
    counter = Agent("counter", model=endpoint.model(), output=int)
    lead = Agent("lead", model=endpoint.model(), tools=[counter], output=str)
    result = await (await site.start(lead)).run(lead, "Go")

    assert (result.output, result.tool_results[0].content) == ("3", "3")
    assert (result.iterations, result.metadata.usage.total_tokens) == (2, 45)


async def test_changing_a_result_changes_no_later_one(site, endpoint):
    endpoint.script("Hello.", "Again.")
    engine = await site.start(Agent("a", model=endpoint.model()))
    first = await engine.run("a", "Hi", session="s")
    first.messages[1].content = first.prompt.output[0].content = "[redacted]"

    assert (await engine.run("a", "Hi", session="s")).messages[1].content == "Hello."
