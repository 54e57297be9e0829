"""A run goes on under new code, and under workers that do not all have the same."""

import pytest
from pydantic import create_model

from bide import Agent, ToolContext, UnavailableError, tool
from tests.endpoint import calls


@pytest.fixture
async def answered(site, endpoint):
    """A run that parked under the old release, and was approved while no worker was up."""

    @tool(approval=True)
    def refund(order: str, speed: str = "slow") -> str:
        """Old words."""
        return "old body"

    endpoint.script(calls("refund", order="7"), "Done.")
    async with site.engine(Agent("support", model=endpoint.model(), instructions="Old", tools=[refund])) as old:
        [interrupt] = (await old.run("support", "Go")).interrupts
    run = (await site.start()).get(interrupt.run_id)
    await run.resume(interrupt.id)
    return run


async def test_a_run_keeps_its_instructions_schemas_and_defaults_and_gets_the_new_code(site, endpoint, answered):
    def refund(order: str, speed: str = "fast") -> str:
        """New words."""
        return f"new body, {speed}"

    await site.start(
        Agent("support", model=endpoint.model(), instructions="New", tools={"refund": refund, "x": refund})
    )
    assert (await answered.result()).tool_results[0].content == "new body, slow"
    first, last = endpoint.requests
    assert (last.instructions, last.body["tools"]) == ("Old", first.body["tools"])


async def test_a_held_call_stays_held_under_code_that_asks_no_approval(site, endpoint):
    ran = []
    endpoint.script(calls("wipe"), "Done.")
    wipe = tool(lambda: ran.append(1), name="wipe")
    async with site.engine(Agent("a", model=endpoint.model(), tools=[tool(wipe, approval=True)])) as old:
        [interrupt] = (await old.run("a", "Go")).interrupts
    run = (await site.start(Agent("a", model=endpoint.model(), tools=[wipe]))).get(interrupt.run_id)
    await run.send("Wake up")
    await run.reject(interrupt.id)
    assert ((await run.result()).tool_results[0].status, ran) == ("rejected", [])


async def test_a_tool_that_is_gone_never_starts(site, endpoint, answered):
    await site.start(Agent("support", model=endpoint.model()), start_timeout=0.1)
    [result] = (await answered.result()).tool_results
    assert result.content == "This call never started. No worker has the tool 'refund' of agent 'support'."


async def test_an_agent_that_is_gone_fails_the_run_until_it_is_back(site, endpoint, answered):
    async with site.engine(Agent("other", model=endpoint.model()), start_timeout=0.1) as engine:
        unopened = await engine.start("suport", "Go")
        for run, name in ((answered, "support"), (unopened, "suport")):
            with pytest.raises(UnavailableError, match=f"No worker has the agent '{name}'"):
                await run.result()
    await site.start(Agent("support", model=endpoint.model()))
    await answered.retry()
    assert (await answered.result()).content == "Done."


async def test_a_worker_that_lacks_the_agent_hands_the_work_to_one_that_has_it(site, endpoint):
    def look(ctx: ToolContext, n: int) -> str:
        return f"{n} " + "x" * 9_000

    endpoint.script(lambda request: calls("look", n=len(request.results)) if len(request.results) < 6 else "Done.")
    lacking = await site.start(Agent("other", model=endpoint.model()), start_timeout=5)
    agent = Agent("support", model=endpoint.model(), tools=[tool(look, inline=True)], model_attempts=1, inline=True)
    await site.start(agent)

    assert (await lacking.run("support", "Go", session="s")).content == "Done."
    assert [each[:2] for each in endpoint.requests[-1].results] == [f"{n} " for n in range(6)]
    assert len(endpoint.requests) == 7
    await site.replay()


async def test_the_output_class_can_move_to_another_module(site, endpoint):
    def release(module):
        output = create_model("Receipt", total=(int, ...), __module__=module)
        tools = [tool(lambda: "paid", name="pay", approval=True)]
        return Agent("till", model=endpoint.model(), tools=tools, output=output)

    endpoint.script(calls("pay"), calls("final_answer", total=5))
    async with site.engine(release("old_place")) as old:
        [interrupt] = (await old.run("till", "Go")).interrupts
    new = release("new_place")
    run = (await site.start(new)).get(interrupt.run_id, output=new.output)
    await run.resume(interrupt.id)
    assert (await run.result()).output == new.output(total=5)
