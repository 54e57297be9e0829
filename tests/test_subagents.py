"""Agents as tools of other agents."""

import asyncio

import pytest
from pydantic import BaseModel

from bide import Agent, LimitExceededError, RunCancelledError, RunConflictError, ToolContext, ToolInterrupt, tool
from tests.endpoint import Call, Raw, Says, calls
from tests.site import asked, listed, until


def by_agent(**scripts):
    """Each agent's instructions are its name. Its script is a list by step, or a function of the request."""

    def reply(request):
        script = scripts[request.instructions.split()[0]]
        step = sum(role == "tool" for role, _ in request.transcript)
        return script(request) if callable(script) else script[min(step, len(script) - 1)]

    return reply


@pytest.fixture
def agent(endpoint):
    return lambda name, *tools, **options: Agent(
        name, model=endpoint.model(), instructions=name, tools=tools, **options
    )


async def test_two_calls_of_one_subagent_each_get_their_own_answer(site, endpoint, agent):
    def sign(ctx: ToolContext, paper: str) -> str:
        return f"{paper} by {ctx.ask('Who?', answer_type=str)} for {ctx.user_id} {ctx.context} in {ctx.run_id}"

    class Summary(BaseModel):
        count: int

    both = Says(calls=[Call("clerk", {"message": "lease"}), Call("clerk", {"message": "will"})])
    endpoint.script(
        by_agent(
            boss=[both, None, calls("final_answer", count=2)],
            clerk=lambda request: (
                request.results[0] if request.results else calls("sign", paper=request.transcript[0][1])
            ),
        )
    )
    boss = agent("boss", agent("clerk", sign), output=Summary)
    engine = await site.start(boss)
    run = await engine.start(boss, "Go", id="root", user_id="u1", context="acme", session="s")
    paused = await run.wait()
    assert {(each.run_id, each.agent, each.session) for each in paused.interrupts} == {("root", "clerk", "s")}
    assert paused.metadata.usage.total_tokens == 3 * 15

    for interrupt in reversed(paused.interrupts):
        await run.resume(interrupt.id, value=interrupt.arguments["paper"].upper())
    result = await run.result()
    assert [each.content for each in result.tool_results[:2]] == [
        "lease by LEASE for u1 acme in root",
        "will by WILL for u1 acme in root",
    ]
    assert (result.output, result.metadata.usage.total_tokens, result.iterations) == (Summary(count=2), 6 * 15, 2)
    assert {tuple(each.tools) for each in endpoint.requests if each.instructions == "clerk"} == {("sign",)}
    assert len(await engine.session("s").prompts()) == 1
    with pytest.raises(RunConflictError, match="through that run"):
        engine.get("root/sub/123")
    await site.replay()


async def test_two_held_calls_of_one_subagent_are_answered_in_reverse_and_each_reaches_its_own(site, endpoint, agent):
    signed = []

    @tool(approval=True)
    def sign(paper: str) -> str:
        signed.append(paper)
        return f"signed the {paper}"

    both = Says(calls=[Call("clerk", {"message": "lease"}), Call("clerk", {"message": "will"})])
    endpoint.script(
        by_agent(
            boss=[both, None, "Done."],
            clerk=lambda r: r.results[0] if r.results else calls("sign", paper=r.transcript[0][1]),
        )
    )
    boss = agent("boss", agent("clerk", sign))
    run = await (await site.start(boss)).start(boss, "Go")
    lease, will = sorted((await run.wait()).interrupts, key=lambda each: each.arguments["paper"])
    assert (lease.run_id, will.run_id, signed) == (run.id, run.id, [])

    await run.resume(will.id)
    await until(lambda: signed)
    assert (signed, (await run.wait()).interrupts) == (["will"], [lease])
    await run.resume(lease.id, arguments={"paper": "new lease"})
    first, second = (await run.result()).tool_results
    assert first.content.endswith("signed the new lease")
    assert (second.content, signed) == ("signed the will", ["will", "new lease"])


async def test_cancelling_the_root_stops_every_level_and_empties_the_inbox(site, endpoint, agent):
    entries = []

    async def dig() -> str:
        entries.append(1)
        await asyncio.sleep(0.05)
        return "more"

    endpoint.script(
        by_agent(
            top=[Says(calls=[Call("middle", {"message": "Go"}), Call("asker", {"message": "Go"})])],
            middle=[calls("digger", message="Go")],
            digger=[calls("dig")],
            asker=[calls("dig")],
        )
    )
    digger, asker = agent("digger", dig, max_iterations=None), agent("asker", tool(dig, approval=True))
    top = agent("top", agent("middle", digger), asker)
    engine = await site.start(top)
    run = await engine.start(top, "Go")
    await asked(run)
    await until(lambda: len(entries) > 2)

    await run.cancel()
    with pytest.raises(RunCancelledError) as raised:
        await run.result()
    assert [each.status for each in raised.value.messages[2:]] == ["unknown", "unknown"]
    assert await listed(engine.pending()) == []
    statuses = [
        (await site.client.get_workflow_handle(each.workflow_id).describe()).status.name
        for each in await site.histories()
    ]
    assert statuses == ["CANCELED"] * 4
    await site.replay()


async def test_the_budget_covers_subagents_that_run_side_by_side(site, endpoint, agent):
    endpoint.script(by_agent(top=[Says(calls=[Call("digger", {"message": "Go"})] * 4)], digger=[calls("dig")]))
    top = agent("top", agent("digger", tool(lambda: "more", name="dig")), token_budget=300)
    with pytest.raises(LimitExceededError, match=r"'top' has used \d+ tokens, and its token_budget is 300"):
        await (await site.start(top)).run(top, "Go")
    assert 20 <= len(endpoint.requests) < 40  # Alone, each of the four would have made 19.
    await site.replay()


async def test_a_subagent_that_fails_or_is_terminated_is_a_result_and_its_question_goes(site, endpoint, agent):
    tasks = [Call("broken", {"message": "Go"}), Call("asker", {"message": "Go"}), Call("asker", {"task": "Go"})]
    endpoint.script(by_agent(top=[Says(calls=tasks), "Done."], broken=[Raw(400, "no")], asker=[calls("wipe")]))
    top = agent("top", agent("broken"), agent("asker", tool(lambda: "", name="wipe", approval=True)))
    engine = await site.start(top)
    paused = await engine.run(top, "Go")

    [child] = (await site.client.get_workflow_handle(paused.run_id).describe()).raw_description.pending_children
    await site.client.get_workflow_handle(child.workflow_id).terminate()
    results = (await engine.get(paused.run_id).result()).tool_results
    assert [each.status for each in results] == ["error", "unknown", "error"]
    assert "answered 400" in results[0].content


async def test_a_subagents_deadline_is_kept_by_the_root(site, endpoint, agent):
    wipe = tool(lambda: "wiped", name="wipe", approval=lambda ctx, arguments: ToolInterrupt("Quick", timeout=0.05))
    endpoint.script(
        by_agent(
            top=[calls("asker", message="Go"), "Done."], asker=lambda r: r.results[0] if r.results else calls("wipe")
        )
    )
    top = agent("top", agent("asker", wipe))
    result = await (await (await site.start(top)).start(top, "Go")).result()
    assert result.tool_results[0].content == "Rejected: nobody answered before the deadline."


async def test_a_doubtful_call_keeps_its_key_when_another_subagent_repeats_it(site, endpoint, agent):
    keys = []

    def charge(ctx: ToolContext) -> str:
        keys.append(ctx.idempotency_key)
        if len(keys) == 1:
            raise TimeoutError
        return "charged"

    tries = [calls("biller", message=f"Try {n}") for n in range(3)]
    endpoint.script(by_agent(top=[*tries, "Done."], biller=[calls("charge"), "Not sure."]))
    top = agent("top", agent("biller", charge))
    await (await site.start(top)).run(top, "Go")
    assert [keys.index(key) for key in keys] == [0, 0, 2]


async def test_a_subagent_continues_as_new_and_still_reaches_its_parent(site, endpoint, agent):
    def read(ctx: ToolContext, page: int) -> str:
        return "x" * 4_100_000 if page == 0 else str(ctx.ask("Go on?"))

    endpoint.script(
        by_agent(
            top=[calls("reader", message="Go"), "Done."], reader=[calls("read", page=0), calls("read", page=1), "Read."]
        )
    )
    top = agent("top", agent("reader", read))
    run = await (await site.start(top)).start(top, "Go")
    await run.resume((await run.wait()).interrupts[0].id)
    result = await run.result()
    assert (result.tool_results[0].content, result.metadata.usage.total_tokens) == ("Read.", 5 * 15)
    await site.replay()


async def test_an_answer_that_came_after_a_cancel_reaches_no_subagent(site, endpoint, agent):
    ran, heard = [], []
    endpoint.script(by_agent(top=[calls("asker", message="Go")], asker=[calls("wipe")]))
    top = agent("top", agent("asker", tool(lambda: ran.append(1), name="wipe", approval=True)), notify=heard.append)
    async with site.engine(top) as engine:
        [interrupt] = (await engine.run(top, "Go")).interrupts
    handle = site.client.get_workflow_handle(interrupt.run_id)
    await handle.cancel()
    await handle.signal("resume", {"interrupt_id": interrupt.id})

    await site.start(top)
    await until(lambda: {"answer", "end"} <= {event.type for event in heard})
    assert (ran, {event.outcome for event in heard if event.type == "answer"}) == ([], {"withdrawn"})
    await site.replay()


@pytest.mark.parametrize("ending", [Raw(400, "no"), Says("Charging n", finish="length")], ids=["fails", "is cut off"])
async def test_what_a_subagent_did_before_it_broke_off_keeps_its_key(site, endpoint, agent, ending):
    keys = []

    def charge(ctx: ToolContext) -> str:
        keys.append(ctx.idempotency_key)
        return "charged"

    tries = [calls("middle", message="Try"), calls("biller", message="Try")]
    endpoint.script(
        by_agent(
            top=[*tries, "Done."], middle=[calls("biller", message="Go"), ending], biller=[calls("charge"), "Done."]
        )
    )
    biller = agent("biller", charge)
    top = agent("top", agent("middle", biller), biller)
    result = await (await site.start(top)).run(top, "Go")
    assert ([each.status for each in result.tool_results], keys) == (["error", "ok"], keys[:1] * 2)
    await site.replay()


async def test_an_idempotent_call_of_a_subagent_that_then_failed_keeps_its_key(site, endpoint, agent):
    keys = []

    @tool(idempotent=True)
    def charge(ctx: ToolContext) -> str:
        keys.append(ctx.idempotency_key)
        return "charged"

    bill = calls("biller", message="Bill")
    endpoint.script(bill, calls("charge"), Raw(400, "no"), bill, calls("charge"), "Billed.", "Done.")
    top = agent("top", agent("biller", charge))
    await (await site.start(top)).run(top, "Go")
    assert keys == [keys[0], keys[0]]


async def test_a_subagents_output_may_be_null(site, endpoint, agent):
    endpoint.script(calls("finder", message="Go"), calls("final_answer", value=None), "Done.")
    top = agent("top", agent("finder", output=int | None))
    [result] = (await (await site.start(top)).run(top, "Go")).tool_results
    assert result.content == "null"
