"""Finding runs and open interrupts with `engine.runs()` and `engine.pending()`."""

import asyncio

import pytest

from bide import Agent, ConfigurationError, ProviderError, ToolContext, tool
from tests.endpoint import Call, Raw, Says, calls
from tests.site import listed, until

AWKWARD = [
    *("acme", "ACME", "acme ", "acm", "acme-corp", "acme corp", "acme%20corp", "acmé", "ACMÉ", "acme♡corp", "♡"),
    *("o'brien", '"acme"', "acme\\", "' OR '1'='1", "acme OR x", "acme*", "ac_e", "%", "NEAR(acme)", "a=b", "a\nb\0"),
    *("<b>\x1b[31m", "東京🙂", "007", "7", "true", "2027-01-01T00:00:00Z"),
]


@tool
async def approve(ctx: ToolContext) -> str:
    ctx.ask("Go on?")
    return "done"


def model(request):
    message = request.transcript[0][1]
    if message == "fail":
        return Raw(400, {"error": {"message": "no"}})
    if message == "finish" or request.results:
        return "Done."
    if "support" in request.tools:
        return calls("support", message=message)
    return Says(calls=[Call("approve")] * (2 if message == "twice" else 1))


@pytest.fixture
def support(endpoint):
    endpoint.script(model)
    return Agent("support", model=endpoint.model(), tools=[approve])


async def lists(expected, listing, **filters):
    """Wait until the listing gives these runs, in any order: it may lag behind them."""
    found = []

    async def agrees():
        found[:] = sorted(getattr(each, "run_id", each.id) for each in await listed(listing(**filters)))
        return found == sorted(expected)

    try:
        await until(agrees, 20)
    except TimeoutError:
        assert found == sorted(expected), filters


async def test_each_filter_narrows_both_lists(site, endpoint, support):
    engine = await site.start(support, sales := Agent("sales team", model=endpoint.model(), tools=[approve]))
    await engine.run(support, "ask", id="a", user_id="ann", labels={"tenant": "x", "tier": "gold"})
    await engine.run(support, "ask", id="b", user_id="bob", labels={"tenant": "x"})
    await engine.run(sales, "ask", id="c", user_id="ann")

    for listing in (engine.pending, engine.runs):
        await lists("abc", listing)
        await lists("ab", listing, agent="support")
        await lists("c", listing, agent=sales)
        await lists("ac", listing, user_id="ann")
        await lists("ab", listing, labels={"tenant": "x"})
        await lists("a", listing, labels={"tenant": "x", "tier": "gold"})
        await lists("", listing, agent=sales, user_id="bob")
        for nobody in ("", "x" * 5_000):
            await lists("", listing, user_id=nobody)
            await lists("", listing, labels={"tenant": nobody})
    assert [each.run_id for each in await listed(engine.pending())] == ["c", "b", "a"]


async def test_runs_are_listed_by_status(site, support):
    engine = await site.start(support)
    await engine.run(support, "finish", id="completed")
    await engine.run(support, "ask", id="interrupted")
    await engine.run(support, "ask", id="cancelled")
    await engine.get("cancelled").cancel()
    await engine.start(support, "fail", id="failed")
    await (await site.start(task_queue="unpolled")).start("support", "ask", id="running")

    for status in ("completed", "interrupted", "cancelled", "failed", "running"):
        await lists([status], engine.runs, status=status)
    assert all(run.id == run.status for run in await listed(engine.runs()))
    with pytest.raises(ConfigurationError, match="running, interrupted"):
        await listed(engine.runs(status="parked"))


async def test_awkward_text_matches_itself_and_nothing_else(site, support):
    engine = await site.start(support)
    names = {f"run-{number}": text for number, text in enumerate(AWKWARD)}
    await asyncio.gather(
        *(engine.run(support, "ask", id=id, user_id=text, labels={"t": text, text: "v"}) for id, text in names.items())
    )
    await lists(names, engine.pending)

    for id, text in names.items():
        for filters in ({"user_id": text}, {"labels": {"t": text}}, {"labels": {text: "v"}}):
            assert [each.run_id for each in await listed(engine.pending(**filters))] == [id], filters
        [run] = await listed(engine.runs(user_id=text))
        assert (run.user_id, run.labels) == (text, {"t": text, text: "v"})


async def test_a_long_list_is_whole_and_leaves_out_near_matches(site, support, monkeypatch):
    monkeypatch.setattr("bide.client.listing._BATCH", 2)
    engine = await site.start(support)
    for id, tenant in zip("abcdefg", "xxXXXxx", strict=True):
        await engine.run(support, "twice", id=id, labels={"tenant": tenant})

    await lists("aabbffgg", engine.pending, labels={"tenant": "x"})
    await lists("abcdefg", engine.runs)


async def test_the_lists_span_task_queues_and_need_no_worker(site, support):
    for queue in ("east", "west"):
        async with site.engine(support, task_queue=queue) as engine:
            paused = await engine.run(support, "ask", id=queue)
    client = await site.start()
    await lists(["east", "west"], client.pending)

    await client.get("west").resume(paused.interrupts[0].id)

    assert [each.run_id for each in await listed(client.pending())] == ["east"]
    assert [each.id for each in await listed(client.runs(status="running"))] == ["west"]
    assert [each.id for each in await listed(client.runs(status="interrupted"))] == ["east"]


async def test_a_subagents_question_is_listed_once_under_the_root(site, endpoint, support):
    engine = await site.start(Agent("lead", model=endpoint.model(), tools=[support]))
    await engine.run("lead", "ask", id="r", user_id="ann")

    for filters in ({}, {"agent": "lead"}, {"agent": "support"}, {"user_id": "ann"}):
        await lists("r", engine.pending, **filters)
    await lists("r", engine.runs)
    await lists("", engine.runs, agent="support")


async def test_a_retried_run_is_listed_once(site, endpoint, support):
    engine = await site.start(support)
    with pytest.raises(ProviderError):
        await engine.run(support, "fail", id="r", labels={"t": "x"})
    await lists("r", engine.runs, status="failed")
    endpoint.script(calls("approve"))

    await engine.get("r").retry()

    await lists("r", engine.pending, labels={"t": "x"})
    assert [(each.id, each.status) for each in await listed(engine.runs())] == [("r", "interrupted")]
    assert await listed(engine.runs(status="failed")) == []


async def test_a_run_that_is_retried_with_no_worker_up_is_listed_as_before(site, endpoint, support):
    endpoint.script(Raw(400, "no"))
    async with site.engine(support) as worker:
        with pytest.raises(ProviderError):
            await worker.run(support, "Go", id="r", user_id="u1")
    client = await site.start()
    await client.get("r").retry()
    [run] = await until(lambda: listed(client.runs(status="running")))
    assert (run.id, run.agent, run.user_id) == ("r", support.name, "u1")


async def test_a_run_that_continued_as_new_is_listed_once(site, endpoint, support):
    engine = await site.start(support)
    endpoint.script(Says("x" * 4_100_000, calls=[Call("approve")]))
    await engine.run(support, "ask", id="r", user_id="ann")

    async def continued():
        return len(await listed(site.client.list_workflows())) > 1

    await until(continued)
    await lists("r", engine.pending, user_id="ann")
    await lists("r", engine.runs, user_id="ann")


async def test_a_namespace_that_no_worker_has_seen_can_be_listed(site):
    client = await site.start()
    assert await listed(client.pending(user_id="ann")) == await listed(client.runs(agent="support")) == []

    await client.start("support", "ask", id="r", user_id="ann")

    await lists("r", client.runs, user_id="ann", status="running")
    assert await listed(client.pending()) == []
