"""Temporal's limits are not the user's problem."""

import pytest

from bide import Agent, ConfigurationError, ToolContext, tool
from tests.endpoint import Call, Says, calls
from tests.site import listed

MB = 1_000_000


async def test_a_20_mb_message_result_and_answer_each_arrive_whole(site, endpoint):
    entries = []

    def export(ctx: ToolContext) -> str:
        entries.append(len(ctx.ask("Paste it", answer_type=str)))
        return "r" * 20 * MB

    endpoint.script(calls("export"), Says(["a" * MB] * 20))
    agent = Agent("clerk", model=endpoint.model(), tools=[export])
    await site.start(agent, heartbeat_timeout=30)
    client = await site.start()
    paused = await client.run(agent, "m" * 20 * MB)
    run = client.get(paused.run_id)
    await run.resume(paused.interrupts[0].id, value="v" * 20 * MB)

    assert len((await run.result()).content) == 20 * MB
    assert entries == [20 * MB]
    assert [len(text) for _, text in endpoint.requests[-1].transcript] == [20 * MB, len("export()"), 20 * MB]


async def test_a_client_without_the_store_can_start_a_run_whose_tool_returns_5_mb(site, endpoint):
    entries = []

    def export() -> str:
        entries.append(1)
        return "r" * 5 * MB

    endpoint.script(calls("export"), "Exported.")
    engine = await site.start(Agent("clerk", model=endpoint.model(), tools=[export]))
    run = await (await site.start(store=None)).start("clerk", "Go")
    for reading in (run.result, run.wait, lambda: listed(run.events())):
        with pytest.raises(ConfigurationError, match="BIDE_STORE"):
            await reading()

    result = await engine.get(run.id).result()
    assert (result.content, entries, (await run.state()).status) == ("Exported.", [1], "completed")
    assert endpoint.requests[-1].results == [result.tool_results[0].content] == ["r" * 5 * MB]


async def test_a_client_without_the_store_is_told_and_sends_nothing(site, endpoint, tmp_path):
    def ask(ctx: ToolContext) -> str:
        return ctx.ask("Paste it", answer_type=str)

    endpoint.script(calls("ask"), "a" * MB)
    agent = Agent("clerk", model=endpoint.model(), tools=[ask])
    engine, bare = await site.start(agent), await site.start(store=None)
    with pytest.raises(ConfigurationError, match="BIDE_STORE"):
        await bare.start("clerk", "m" * 5 * MB)
    paused = await bare.run("clerk", "Go")
    other = await site.start(store=f"sqlite:///{tmp_path}/another.db")
    for client in (bare, other):
        with pytest.raises(ConfigurationError, match="BIDE_STORE"):
            await client.get(paused.run_id).resume(paused.interrupts[0].id, value="v" * 5 * MB)
    with pytest.raises(ConfigurationError, match="BIDE_STORE"):
        await other.run("clerk", "m" * MB)
    stray = {"interrupt_id": paused.interrupts[0].id, "value": "v" * MB}
    await other.client.get_workflow_handle(paused.run_id).signal("resume", stray)

    await engine.get(paused.run_id).resume(paused.interrupts[0].id, value="short")
    assert len((await engine.get(paused.run_id).result()).content) == MB
    for client in (bare, other):
        with pytest.raises(ConfigurationError, match="BIDE_STORE"):
            await client.get(paused.run_id).result()
    assert [each.results for each in endpoint.requests] == [[], ["short"]]


@pytest.mark.parametrize(
    ("count", "size", "options"),
    [(200, 30_000, {}), (200, 30_000, {"inline": True}), (250, 250_000, {})],
    ids=["middling", "middling inline", "large"],
)
async def test_one_reply_with_hundreds_of_calls_completes(site, endpoint, count, size, options):
    @tool(**options)
    async def echo(text: str) -> str:
        return text[:30_000]

    endpoint.script(Says(calls=[Call("echo", {"text": f"{n:03}".ljust(size, "x")}) for n in range(count)]), "Done.")
    agent = Agent("clerk", model=endpoint.model(), tools=[echo])
    result = await (await site.start(agent, heartbeat_timeout=30)).run(agent, "Go")
    assert [each.content[:3] for each in result.tool_results] == [f"{n:03}" for n in range(count)]
    assert {len(each) for each in endpoint.requests[-1].results} == {30_000}
    await site.replay()


async def test_a_hundred_large_calls_wait_for_approval_at_once(site, endpoint):
    endpoint.script(Says(calls=[Call("post", {"text": "x" * 30_000})] * 100), "Done.")

    @tool(approval=True)
    def post(text: str) -> int:
        return len(text)

    agent = Agent("clerk", model=endpoint.model(), tools=[post])
    engine = await site.start(agent, heartbeat_timeout=30)
    paused = await engine.run(agent, "Go")
    assert [len(each.arguments["text"]) for each in paused.interrupts] == [30_000] * 100
    for interrupt in paused.interrupts:
        await site.client.get_workflow_handle(paused.run_id).signal("resume", {"interrupt_id": interrupt.id})
    assert [each.content for each in (await engine.get(paused.run_id).result()).tool_results] == ["30000"] * 100


@pytest.mark.parametrize("inline", [False, True])
async def test_a_long_run_continues_as_new_unseen(site, endpoint, inline):
    @tool(inline=inline)
    async def read(ctx: ToolContext, page: int) -> str:
        if page == 20:
            ctx.ask("Go on?")
        return f"{page:02}{ctx.context}".ljust(300_000, "x")

    endpoint.script(lambda request: calls("read", page=n) if (n := len(request.results)) < 30 else "Done.")
    agent = Agent("reader", model=endpoint.model(), tools=[read], inline=inline)
    engine = await site.start(agent)
    paused = await engine.run(agent, "Read", id="long", context="!")
    await engine.get("long").resume(paused.interrupts[0].id)

    result = await (await engine.start(agent, "Read", id="long", context="!")).result()
    assert [each[:3] for each in endpoint.requests[-1].results] == [f"{n:02}!" for n in range(30)]
    assert (result.iterations, result.metadata.usage.total_tokens, len(result.messages)) == (31, 31 * 15, 62)
    assert len(await site.histories("long")) == 3
    await site.replay()


async def test_history_holds_each_result_once(site, endpoint):
    endpoint.script(lambda request: calls("read") if len(request.results) < 20 else "Done.")
    agent = Agent("reader", model=endpoint.model(), tools={"read": lambda: "needle".ljust(4_000, "x")})
    await (await site.start(agent)).run(agent, "Read")
    [history] = await site.histories()
    assert sum(event.SerializeToString().count(b"needle") for event in history.events) == 20
