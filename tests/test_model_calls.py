"""Model calls that fail: retries, fallbacks, limits, and going on afterwards."""

import asyncio
import re
import threading

import pytest

from bide import Agent, BideError, Image, LimitExceededError, ProviderError, RunConflictError
from tests.endpoint import Call, Endpoint, Raw, Says, calls
from tests.site import until

BUSY = Raw(503, "busy", {"retry-after-ms": "1"})


@pytest.mark.parametrize("inline", [False, True])
async def test_retries_obey_retry_after_and_each_failure_is_logged(site, endpoint, caplog, inline):
    endpoint.script(Raw(503, "busy"), Raw(429, "slow down", {"retry-after": "2"}), "Hello.")
    agent = Agent("clerk", model=endpoint.model(), model_attempts=3, inline=inline)
    assert (await (await site.start(agent)).run(agent, "Hi")).content == "Hello."
    assert len(endpoint.requests) == 3
    assert endpoint.requests[2].time - endpoint.requests[1].time >= 2
    assert [each.args[0] for each in caplog.records if each.msg.startswith("Attempt")] == [1, 2]
    await site.replay()


@pytest.mark.parametrize("inline", [False, True])
async def test_a_permanent_error_fails_at_once(site, endpoint, inline):
    endpoint.script(Raw(400, {"error": {"message": "bad schema"}}))
    agent = Agent("clerk", model=endpoint.model(), inline=inline)
    run = await (await site.start(agent)).start(agent, "Hi")
    with pytest.raises(ProviderError, match="bad schema") as raised:
        await run.wait()
    error = raised.value
    assert (error.retryable, error.status, error.run_id, len(endpoint.requests)) == (False, 400, run.id, 1)
    assert [each.content for each in error.messages] == ["Hi"]
    assert (await run.state()).status == "failed"


async def test_a_stream_with_no_content_is_dropped_and_tried_again(site, endpoint):
    endpoint.script(Says("Half", then="stall"), "Whole.")
    agent = Agent("clerk", model=endpoint.model(stall_timeout=1))
    assert (await (await site.start(agent)).run(agent, "Hi")).content == "Whole."
    assert endpoint.requests[0].left.is_set()


async def test_a_failed_run_is_retried_without_repeating_a_call(site, endpoint):
    charges = []
    endpoint.script(calls("charge"), BUSY, BUSY)
    tools = {"charge": lambda: charges.append(1) or "receipt 1"}
    async with site.engine(
        Agent("clerk", model=endpoint.model(), tools=tools, instructions="Old", model_attempts=2)
    ) as old:
        run = await old.start("clerk", "Charge", id="order-7")
        with pytest.raises(ProviderError, match=r"Gave up after attempt 2") as raised:
            await run.result()
    assert raised.value.retryable

    endpoint.script("Charged.")
    client = await site.start()
    run = client.get("order-7")
    outcomes = await asyncio.gather(run.retry(), run.retry(), return_exceptions=True)
    assert None in outcomes
    await site.start(Agent("clerk", model=endpoint.model(), tools=tools, instructions="New"))

    result = await run.result()
    assert (result.content, result.iterations, charges) == ("Charged.", 2, [1])
    assert (endpoint.requests[-1].results, endpoint.requests[-1].instructions) == (["receipt 1"], "Old")
    assert len(endpoint.requests) == 4
    assert (await client.run("clerk", "Charge", id="order-7")).content == "Charged."
    with pytest.raises(RunConflictError, match="is completed"):
        await run.retry()
    await site.replay()


async def test_a_fallback_takes_over_and_a_model_that_asked_for_a_pause_gets_it(site, endpoint):
    endpoint.script(Raw(429, "slow down", {"retry-after": "600"}))
    with Endpoint(calls("look"), "From the spare.") as spare:
        models = [endpoint.model("openai"), spare.model("anthropic")]
        agent = Agent(
            "clerk", model=models, tools={"look": lambda: "seen"}, params={"temperature": 0.5}, model_attempts=1
        )
        result = await (await site.start(agent)).run(agent, "Hi")
    assert (result.content, result.metadata.provider, len(endpoint.requests)) == ("From the spare.", "anthropic", 1)
    assert ["temperature" in each.body for each in (endpoint.requests[0], spare.requests[0])] == [True, False]


async def test_a_fallback_on_another_api_accepts_calls_that_the_first_model_botched(site, endpoint):
    ran = []

    def add(a: int = 0):
        ran.append(a)

    endpoint.script(Says(calls=[Call("add", '{"a": 1,, }'), Call("add", "[1]")]), BUSY, BUSY)
    with Endpoint(calls("add", a=2), "2") as spare:
        agent = Agent("clerk", model=[endpoint.model(), spare.model("anthropic")], tools=[add])
        result = await (await site.start(agent)).run(agent, "Add")

    assert (result.content, ran, spare.refusals) == ("2", [2], [])
    _, asked, answered = (message["content"] for message in spare.requests[0].body["messages"])
    assert [block["input"] for block in asked] == [{}, {}]
    assert [block["is_error"] for block in answered] == [True, True]
    assert '{"a": 1,, }' in answered[0]["content"] and "[1]" in answered[1]["content"]


async def test_when_every_model_refuses_the_error_names_each(site, endpoint):
    endpoint.script(Raw(404, "gone"), Raw(401, "who?"))
    agent = Agent("clerk", model=[endpoint.model(id="a"), endpoint.model(id="b")])
    with pytest.raises(ProviderError, match=r"openai-chat:a .*404.*openai-chat:b .*401"):
        await (await site.start(agent)).run(agent, "Hi")


@pytest.mark.parametrize(
    ("limit", "name"), [({"max_iterations": 2}, "max_iterations"), ({"token_budget": 30}, "budget")]
)
async def test_a_run_stops_at_its_limit_and_a_retry_allows_as_much_again(site, endpoint, limit, name):
    endpoint.script(calls("look"), calls("look"), calls("look"), "Done.")
    agent = Agent("clerk", model=endpoint.model(), tools={"look": lambda: "seen"}, **limit)
    run = await (await site.start(agent)).start(agent, "Go")
    with pytest.raises(LimitExceededError, match=name) as raised:
        await run.result()
    assert [each.role for each in raised.value.messages] == ["user", "assistant", "tool", "assistant", "tool"]
    await run.retry()
    assert (await run.result()).iterations == 4


async def test_a_message_lands_after_the_open_calls_results(site, endpoint):
    entered, release = asyncio.Event(), asyncio.Event()

    async def look() -> str:
        entered.set()
        await release.wait()
        return "seen"

    endpoint.script(calls("look"), "Done.")
    agent = Agent("clerk", model=endpoint.model(), tools=[look])
    run = await (await site.start(agent)).start(agent, "Go")
    await entered.wait()
    await run.send("In French")
    await run.send("Briefly")
    release.set()
    await run.result()

    assert endpoint.requests[-1].transcript[2:] == [("tool", "seen"), ("user", "In French"), ("user", "Briefly")]
    with pytest.raises(RunConflictError, match="takes no more messages"):
        await run.send("Too late")


async def test_a_message_to_a_run_that_fails_to_open_reaches_its_retry(site, endpoint):
    endpoint.script("Done.")
    prompts = []
    run = await (await site.start()).start("clerk", "Refund order 7")
    await run.send("No, order 8")
    await site.start(Agent("clerk", model=endpoint.model(), instructions=lambda context: prompts[0]))
    with pytest.raises(BideError, match="IndexError"):
        await run.result()

    prompts.append("Be brief.")
    await run.retry()
    await run.result()
    assert endpoint.requests[0].transcript == [("user", "Refund order 7"), ("user", "No, order 8")]
    await site.replay()


async def test_a_message_sent_during_the_last_reply_still_gets_a_model_call(site, endpoint):
    gate = threading.Event()
    endpoint.script(Says(["Good", gate, "bye."]), "Au revoir.")
    agent = Agent("clerk", model=endpoint.model(), max_iterations=1)
    run = await (await site.start(agent)).start(agent, "Go")
    await endpoint.received()
    await run.send("In French")
    gate.set()
    assert [each.content for each in (await run.result()).messages] == ["Go", "Goodbye.", "In French", "Au revoir."]
    await site.replay()


@pytest.mark.parametrize("notify", [None, lambda event: None])
async def test_a_message_that_races_the_end_is_either_heard_or_refused(site, endpoint, notify):
    endpoint.script(lambda request: "Done.")
    agent = Agent("clerk", model=endpoint.model(), notify=notify)
    engine = await site.start(agent)

    async def race(n):
        run = await engine.start(agent, f"Run {n}", session=f"s{n}")
        await until(lambda: any(each.transcript[0] == ("user", f"Run {n}") for each in endpoint.requests))
        await asyncio.sleep(n / 250)
        [refusal] = await asyncio.gather(run.send("More"), return_exceptions=True)
        assert refusal is None or isinstance(refusal, RunConflictError)
        assert (await run.result()).iterations == (1 if refusal else 2)

    for n in range(10):
        await race(n)


@pytest.mark.parametrize("message", [["Look", Image(data=b"corrupt", media_type="image/png")], "forbidden words"])
async def test_one_message_that_the_provider_refuses_does_not_end_its_session(site, endpoint, message):
    endpoint.script(lambda request: Raw(400, "no") if re.search("image/png;|forbidden", str(request.body)) else "Fine.")
    agent = Agent("clerk", model=endpoint.model())
    engine = await site.start(agent)
    with pytest.raises(ProviderError):
        await engine.run(agent, message, session="s")
    for text in ("Hello?", "Good."):
        assert (await engine.run(agent, text, session="s")).content == "Fine."
    assert len(endpoint.requests) == 4
    assert [text[:23] for _, text in endpoint.requests[-1].transcript] == [
        "[A message was left out",
        "Hello?",
        "Fine.",
        "Good.",
    ]
