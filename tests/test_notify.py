"""The hook that tells people about interrupts, answers and ends."""

import asyncio

import pytest

from bide import Agent, ProviderError, tool
from tests.endpoint import Raw, calls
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
