"""The hook that tells people about interrupts, answers and ends."""

import asyncio

import pytest

from bide import Agent, BideError, ProviderError, tool
from tests.endpoint import Call, Raw, Says, calls
from tests.site import until

wipe = tool(lambda: "wiped", name="wipe", approval=True)


async def test_notify_hears_of_a_subagents_interrupt_its_answer_and_the_end(site, endpoint):
    heard = []
    endpoint.script(calls("inner", message="Go"), calls("wipe"), "Inner done.", "Done.")
    agent = Agent(
        "outer",
        model=endpoint.model(),
        tools=[Agent("inner", model=endpoint.model(), tools=[wipe])],
        notify=heard.append,
    )
    engine = await site.start(agent)
    run = await engine.start(agent, "Go")

    [asking] = await until(lambda: list(heard))
    await engine.get(asking.run_id).resume(asking.interrupt.id, by="finance")
    await until(lambda: len(heard) == 3)
    events = {event.type: event for event in heard}
    assert (events["interrupt"].agent, events["answer"].by, events["answer"].outcome) == (
        "inner",
        "finance",
        "approved",
    )
    assert (events["end"].status, events["end"].content, events["end"].run_id) == ("completed", "Done.", run.id)
    await site.replay()


async def test_a_failing_hook_is_retried_and_neither_fails_nor_delays_the_run(site, endpoint):
    tries, mended = [], asyncio.Event()

    async def hook(event):
        tries.append((event.status, mended.is_set()))
        if not mended.is_set():
            raise ConnectionError("https://hooks.example/secret-token")

    endpoint.script("Done.", Raw(400, "no"))
    agent = Agent("clerk", model=endpoint.model(), notify=hook)
    engine = await site.start(agent)
    assert (await engine.run(agent, "Go")).content == "Done."
    with pytest.raises(ProviderError):
        await engine.run(agent, "Go")
    await until(lambda: {("completed", False), ("failed", False)} <= set(tries))
    mended.set()
    await until(lambda: {("completed", True), ("failed", True)} <= set(tries))
    assert b"secret-token" not in await site.recorded()


async def test_notify_hears_of_a_run_that_fails_to_open(site, endpoint):
    heard = []
    agent = Agent("clerk", model=endpoint.model(), instructions=lambda context: context["name"], notify=heard.append)
    with pytest.raises(BideError, match="TypeError"):
        await (await site.start(agent)).run(agent, "Go")
    [end] = await until(lambda: heard)
    assert end.status == "failed"


async def test_a_hook_that_is_down_silences_no_other(site, endpoint):
    def broken(event):
        raise ConnectionError

    heard = []
    endpoint.script(calls("inner", message="Go"), calls("wipe"))
    inner = Agent("inner", model=endpoint.model(), tools=[wipe], notify=broken)
    outer = Agent("outer", model=endpoint.model(), tools=[inner], notify=heard.append)
    await (await site.start(outer)).run(outer, "Go")
    assert (await until(lambda: heard))[0].type == "interrupt"


async def test_an_event_that_a_hook_cannot_take_holds_up_no_other(site, endpoint):
    heard, refused = [], []

    async def hook(event):
        if event.type == "answer":
            refused[:] = refused or [event.interrupt_id]
            if event.interrupt_id in refused:
                raise ConnectionError
            heard.append(event.outcome)

    endpoint.script(Says(calls=[Call("wipe"), Call("wipe")]))
    agent = Agent("clerk", model=endpoint.model(), tools=[wipe], notify=hook)
    run = await (await site.start(agent)).start(agent, "Go")
    await run.wait()
    await run.cancel()
    assert await until(lambda: heard) == ["withdrawn"]
