"""History that the caller holds: it survives JSON, and a pause in it is acted on once."""

import asyncio
import json
import random

import pytest
from pydantic import BaseModel

from bide import (
    Agent,
    ConfigurationError,
    File,
    Image,
    InterruptNotPendingError,
    Prompt,
    RunSuspendedError,
    ToolContext,
    ToolError,
    tool,
)
from tests.endpoint import APIS, Call, Endpoint, Raw, Says, calls, sse
from tests.site import Site


def stored(*prompts):
    return json.loads(json.dumps([prompt.model_dump(mode="json") for prompt in prompts]))


class Note(BaseModel):
    text: str | None


@pytest.fixture
def done():
    return []


@pytest.fixture
def clerk(endpoint, done):
    def look():
        done.append("look")

    async def pay(ctx: ToolContext, amount: int):
        await ctx.once("quote", lambda: done.append("quote"))
        account = ctx.ask("Which account?", answer_type=str)
        ctx.ask("Sure?")
        done.append(f"pay {amount} from {account}")

    endpoint.script(Says(calls=[Call("look"), Call("pay", {"amount": 5})]), "Paid.")
    return Agent("clerk", model=endpoint.model(), tools=[look, pay])


async def park(engine):
    """A run at the second question of its second call, and its prompt as stored then."""
    run = await engine.start("clerk", "Pay")
    await run.resume((await run.wait()).interrupts[0].id, "savings", arguments={"amount": 4})
    paused = await run.wait()
    return run, paused.interrupts[0], stored(paused.prompt)


async def test_the_last_prompt_is_the_active_turn_and_comes_back_filled_in(site, endpoint):
    endpoint.script("Hello.", "Again.")
    engine = await site.start(Agent("clerk", model=endpoint.model()))
    fresh = {"id": "p1", "timestamp": "2027-01-02T03:04:05Z", "content": [{"type": "text", "text": "Hi"}], "output": []}
    first = await engine.run("clerk", prompts=[fresh])
    assert {**stored(first.prompt)[0], "output": []} == fresh
    assert [each.content for each in first.prompt.output] == ["Hello."]

    assert (await engine.run("clerk", prompts=[first.prompt])).content == "Hello."
    await engine.run("clerk", prompts=[first.prompt, Prompt(content="More")])
    assert endpoint.requests[1].transcript == [("user", "Hi"), ("assistant", "Hello."), ("user", "More")]


async def test_a_finished_untyped_prompt_never_gives_a_missing_output(site, endpoint):
    endpoint.script(calls("final_answer", value=4))
    engine = await site.start(Agent("clerk", model=endpoint.model(), output=int))
    prompt = {"content": "2 + 2?", "output": [{"role": "assistant", "content": "Four."}]}

    assert (await engine.run("clerk", prompts=[prompt])).output == 4


@pytest.mark.parametrize("api", APIS)
async def test_any_conversation_reaches_the_model_from_json_as_it_does_from_a_session(site, endpoint, api):
    rng = random.Random(api)
    words = ["tea", "null", '"\\', "æ😀\u2028", "a\r\nb", "\0x"]
    parts = [*words, Image(data=b"\x89PNG", media_type="image/png"), File(data=b"a,b", media_type="text/csv")]

    def note(ctx: ToolContext, value: object):
        ctx.emit(Note(text=None))
        return value

    def fail():
        raise ToolError("No.")

    def call():
        value = rng.choice([None, 0, 1.0, 2**70, {"z": None, "a": []}, *words])
        return rng.choice([Call("note", {"value": value}), Call("fail"), Call("held"), Call("note", "{,"), Call("x")])

    tools = {"note": note, "fail": fail, "held": tool(fail, approval=True)}
    engine = await site.start(Agent("clerk", model=endpoint.model(api), tools=tools, item_types=[Note]))
    prompts = []
    for _ in range(5):
        thought = rng.choice([None, "Let me think."])
        step = Says(rng.choice(["", *words]), [call() for _ in range(rng.randint(1, 4))], thought)
        endpoint.script("From JSON.", step, Says(rng.choice(words), reasoning="So."))
        message = rng.choice([rng.choice(words), rng.sample(parts, 2), rng.sample(parts, 3)])
        await engine.run("clerk", message, prompts=stored(*prompts))
        run = await engine.start("clerk", message, session="s")
        while (result := await run.wait()).interrupts:
            await rng.choice([run.resume, run.reject])(result.interrupts[0].id)
        prompts.append(result.prompt)

        held, kept = (each.body.get("messages") or each.body["input"] for each in endpoint.requests[-3:-1])
        assert json.dumps(held, indent=0) == json.dumps(kept, indent=0)
        assert Prompt.model_validate_json(result.prompt.model_dump_json()) == result.prompt
    assert await engine.session("s").prompts() == prompts


@pytest.mark.parametrize("how", ["cancelled", "terminated"])
async def test_a_run_is_rebuilt_mid_interrupt_with_nothing_repeated(site, endpoint, clerk, done, how):
    engine = await site.start(clerk)
    original, interrupt, prompts = await park(engine)
    with pytest.raises(RunSuspendedError, match=original.id):
        await engine.start(clerk, prompts=prompts)
    await (original.cancel() if how == "cancelled" else site.client.get_workflow_handle(original.id).terminate())

    run, twin = await asyncio.gather(*(engine.start(clerk, prompts=prompts) for _ in range(2)))
    [again] = (await run.wait()).interrupts
    assert (twin.id, again.run_id, again.reason, again.arguments) == (run.id, run.id, "Sure?", {"amount": 4})
    with pytest.raises(InterruptNotPendingError):
        await original.resume(interrupt.id)
    await run.resume(again.id)
    result = await run.result()

    assert sorted(done) == ["look", "pay 4 from savings", "quote"]
    assert (result.content, result.prompt.id, len(endpoint.requests)) == ("Paid.", prompts[0]["id"], 2)
    assert (await engine.run(clerk, prompts=prompts)).run_id == run.id
    with pytest.raises(InterruptNotPendingError, match=run.id):
        await engine.start(clerk, prompts=prompts, id="another")
    await site.replay()


async def test_a_rebuilt_run_can_itself_be_rebuilt(site, clerk, done):
    engine = await site.start(clerk)
    run, _, prompts = await park(engine)
    for _ in range(2):
        await run.cancel()
        run = await engine.start(clerk, prompts=prompts)
        paused = await run.wait()
        prompts = stored(paused.prompt)
    await run.resume(paused.interrupts[0].id)
    await run.result()

    assert sorted(done) == ["look", "pay 4 from savings", "quote"]


@pytest.mark.parametrize("verdict", ["resume", "reject"])
async def test_an_answered_pause_is_never_rebuilt_even_where_temporal_does_not_know_it(site, clerk, verdict):
    engine = await site.start(clerk)
    original, interrupt, prompts = await park(engine)
    await getattr(original, verdict)(interrupt.id)
    with pytest.raises(InterruptNotPendingError, match=original.id):
        await engine.start(clerk, prompts=prompts)
    await original.result()

    async with Site(site.address, "default", site.folder) as elsewhere:
        with pytest.raises(InterruptNotPendingError, match=original.id):
            await (await elsewhere.start()).start("clerk", prompts=prompts)


async def test_a_plain_temporal_start_cannot_rebuild_what_a_client_may_not(site, clerk):
    engine = await site.start(clerk)
    original, interrupt, prompts = await park(engine)
    for run_id, refusal in [("early", RunSuspendedError), ("late", InterruptNotPendingError)]:
        await site.client.start_workflow(
            "AgentRun", {"agent": "clerk", "prompts": prompts}, id=run_id, task_queue="bide"
        )
        with pytest.raises(refusal):
            await engine.get(run_id).result()
        if run_id == "early":
            await original.resume(interrupt.id)


async def test_of_two_rebuilds_under_different_ids_one_gets_to_ask(site, clerk):
    engine = await site.start(clerk)
    original, _, prompts = await park(engine)
    await original.cancel()
    rivals = (engine.run(clerk, prompts=prompts, id=each) for each in "ab")

    kinds = {type(each).__name__ for each in await asyncio.gather(*rivals, return_exceptions=True)}
    assert kinds == {"RunResult", "InterruptNotPendingError"}


async def test_a_new_message_after_a_pause_leaves_its_call_unknown(site, endpoint, clerk):
    engine = await site.start(clerk)
    _, _, prompts = await park(engine)
    result = await engine.run(clerk, "Never mind", prompts=prompts)

    assert [each.status for each in result.messages if each.role == "tool"] == ["ok", "unknown"]


ASKS = {"role": "assistant", "tool_calls": [{"id": "c", "name": "look"}]}
RESULT = {"role": "tool", "call_id": "c", "name": "look", "content": "seen"}
BROKEN = {
    "none": ([], "nothing to do"),
    "blank": ([{"content": " "}], r"prompts\[0\] has no content"),
    "json-text": ('[{"content": "Hi"}]', "prompts: Input should be a valid list"),
    "chat-messages": ([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}], "role"),
    "no-call": ([{"content": "Hi", "output": [RESULT]}], "did not make"),
    "two-results": ([{"content": "Hi", "output": [ASKS, RESULT, RESULT]}], "already has its result"),
    "no-result": ([{"content": "Hi", "output": [ASKS]}], "cannot be rebuilt"),
}


@pytest.mark.parametrize("case", BROKEN)
async def test_prompts_that_do_not_hang_together_are_refused(site, case):
    prompts, message = BROKEN[case]
    with pytest.raises(ConfigurationError, match=message):
        await (await site.start()).start("clerk", prompts=prompts)


@pytest.mark.parametrize("api", APIS)
async def test_reasoning_goes_back_untouched_after_a_pause_and_a_restart(site, endpoint, api):
    def clerk():
        return Agent("clerk", model=endpoint.model(api), tools={"pay": tool(lambda: "paid", approval=True)})

    endpoint.script(Says("Paying.", [Call("pay")], reasoning="It is due."), "Paid.")
    async with site.engine(clerk()) as engine:
        paused = await engine.run("clerk", "Pay")
    run = (await site.start(clerk())).get(paused.run_id)
    await run.resume(paused.interrupts[0].id)
    assert (paused.content, (await run.result()).content) == ("Paying.", "Paid.")

    body = endpoint.requests[1].body
    if api == "openai":
        assert [each.get("type") for each in body["input"][1:4]] == ["reasoning", "message", "function_call"]
        assert (body["input"][1]["encrypted_content"], body["input"][1]["summary"][0]["text"]) == (
            "sealed",
            "It is due.",
        )
    elif api == "anthropic":
        assert body["messages"][1]["content"][0] == {
            "type": "thinking",
            "thinking": "It is due.",
            "signature": "sealed",
        }
    else:
        assert body["messages"][1]["reasoning_content"] == "It is due."


@pytest.mark.parametrize("holder", ["session", "prompts"])
async def test_reasoning_that_was_cut_off_before_its_answer_is_not_sent_back(site, endpoint, holder):
    endpoint.script(Says("Hello.", reasoning="A greeting."), Says(reasoning="Cut off", finish="length"), "Done.")
    engine = await site.start(Agent("clerk", model=endpoint.model("openai")))
    prompts = []
    for message in ("Hi", "Think hard", "Go on"):
        history = {"session": "s"} if holder == "session" else {"prompts": stored(*prompts)}
        prompts.append((await engine.run("clerk", message, **history)).prompt)

    assert "Cut off" in json.dumps(stored(prompts[1]))
    items = endpoint.requests[-1].body["input"]
    assert [each.get("role", "reasoning") for each in items] == ["user", "reasoning", "assistant", "user", "user"]
    assert items[:3] == endpoint.requests[1].body["input"][:3]
    assert (items[1]["encrypted_content"], items[1]["summary"][0]["text"]) == ("sealed", "A greeting.")
    assert items[1]["id"] != items[2]["id"]


async def test_a_fallback_gets_the_call_but_not_the_first_endpoints_signature(site, endpoint):
    signature = {"google": {"thought_signature": "only-for-a"}}
    call = {"index": 0, "id": "c1", "function": {"name": "look", "arguments": "{}"}, "extra_content": signature}
    signed = sse({"choices": [{"index": 0, "delta": {"tool_calls": [call]}, "finish_reason": "tool_calls"}]}, "[DONE]")
    endpoint.script(Raw(200, signed, {"content-type": "text/event-stream"}), Raw(503, "busy"))
    with Endpoint("Done.") as spare:
        agent = Agent("clerk", model=[endpoint.model(), spare.model()], tools={"look": lambda: "seen"})
        await (await site.start(agent)).run(agent, "Look")

    assert endpoint.requests[1].body["messages"][1]["tool_calls"][0]["extra_content"] == signature
    assert spare.requests[0].transcript == [("user", "Look"), ("assistant", "look()"), ("tool", "seen")]
    assert "only-for-a" not in json.dumps(spare.requests[0].body)
