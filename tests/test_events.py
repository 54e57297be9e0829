"""Reading a run's events: live or late, in one go or in pieces, with or without a worker."""

import asyncio
import random
import re
import threading
from contextlib import AsyncExitStack, aclosing

import pytest
from pydantic import BaseModel
from temporalio.api.common.v1 import Payload, WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest
from temporalio.converter import PayloadCodec, WithSerializationContext
from temporalio.service import RPCError

from bide import Agent, ConfigurationError, ProviderError, RunConflictError, RunNotFoundError, ToolContext, tool
from bide.worker.embedded import embedded_server
from tests.endpoint import APIS, CONTEXT_FULL, Call, Raw, Says, calls
from tests.site import Site, listed, until


class Forecast(BaseModel):
    town: str
    highs: list[int]


@tool(approval=True)
async def pay(amount: int) -> str:
    """Pay an amount."""
    return f"paid {amount}"


@tool
async def look(ctx: ToolContext, town: str) -> str:
    """Look at the sky."""
    ctx.emit(Forecast(town=town, highs=[20]))
    return "sunny"


@tool(inline=True)
async def echo(text: str) -> str:
    """Repeat a text."""
    return text


@pytest.fixture
def agent(endpoint):
    return Agent("helper", model=endpoint.model(), tools=[pay, look, echo], item_types=[Forecast])


@pytest.fixture
def short_executions(monkeypatch):
    """Continue as new every step or two, in place of every few hundred."""
    monkeypatch.setattr("bide.workflows.run._MAX_EVENTS", 12)


def types(events):
    return [each.type for each in events]


def text_of(events):
    """What a screen would show."""
    replies = {}
    for each in events:
        if each.type == "text":
            replies[each.reply_id] = replies.get(each.reply_id, "") + each.text
        elif each.type == "restart":
            del replies[each.reply_id]
    return "".join(replies.values())


async def read_until(run, enough, after=None):
    """Read until `enough(events)`, and leave."""
    seen = []
    async with aclosing(run.events(after)) as events:
        async for event in events:
            seen.append(event)
            if enough(seen):
                return seen
    raise AssertionError(f"The stream ended first: {seen}")


async def assert_resumes_anywhere(run, events):
    for place, event in enumerate(events):
        assert re.fullmatch(r"[\w-]+", event.cursor, re.ASCII)
        assert await listed(run.events(after=event.cursor)) == events[place + 1 :]


def reader_tasks():
    names = (getattr(each.get_coro(), "__qualname__", "") for each in asyncio.all_tasks())
    return [name for name in names if name.startswith(("Feed.", "Watch."))]


async def test_a_reader_sees_a_run_through_its_pause_to_its_end(site, endpoint, agent):
    endpoint.script(Says("Looking. ", [Call("look", {"town": "Oslo"})]), calls("pay", amount=250), "Done.")
    engine = await site.start(agent)
    events = []
    async for event in engine.stream(agent, "Go"):
        events.append(event)
        if event.type == "interrupt":
            await engine.get(event.run_id).resume(event.interrupt.id, arguments={"amount": 100}, by="finance")

    assert text_of(events) == "Looking. Done."
    call, item, result, _, interrupt, answer, paid, end = (each for each in events if each.type != "text")
    assert (call.name, call.arguments, result.call_id, result.content) == (
        "look",
        {"town": "Oslo"},
        call.call_id,
        "sunny",
    )
    assert (item.item_type, item.data) == ("Forecast", {"town": "Oslo", "highs": [20]})
    assert (answer.interrupt_id, answer.outcome, answer.by) == (interrupt.interrupt.id, "approved", "finance")
    assert (answer.shown, answer.arguments) == ({"amount": 250}, {"amount": 100})
    assert paid.content.endswith("paid 100")
    assert (end.status, end.content, end.usage.total_tokens) == ("completed", "Done.", 45)
    assert {(each.agent, each.subagent) for each in events} == {("helper", None)}


async def test_the_conversation_so_far_and_an_answer_show_with_no_worker(site, endpoint, agent):
    endpoint.script(calls("pay", amount=5))
    async with site.engine(agent) as engine:
        paused = await engine.run(agent, "Go")
    run = (await site.start()).get(paused.run_id)
    so_far = await listed(run.events(follow=False))
    assert types(so_far) == ["tool_call", "interrupt"]

    await run.reject(paused.interrupts[0].id, "Too dear", by="finance")
    [answer] = await listed(run.events(so_far[-1].cursor, follow=False))
    assert (answer.outcome, answer.reason, answer.arguments) == ("rejected", "Too dear", None)


async def test_a_sent_message_shows_unless_it_is_malformed_or_too_late(site, endpoint, agent):
    endpoint.script(calls("pay", amount=5))
    async with site.engine(agent) as engine:
        paused = await engine.run(agent, "Go")
    run, handle = (await site.start()).get(paused.run_id), site.client.get_workflow_handle(paused.run_id)
    await run.send("In euros")
    await handle.signal("send", {"message": 7})
    await handle.signal("send", {"message": "By card"})
    await run.cancel()
    with pytest.raises(RunConflictError):
        await run.send("Never mind")
    events = await listed(run.events(follow=False))
    assert [each.content for each in events if each.type == "message"] == ["In euros", "By card"]


async def test_an_expiry_is_an_answer(site, endpoint):
    @tool
    async def hurry(ctx: ToolContext) -> None:
        """Ask with a deadline."""
        ctx.ask("Now?", timeout=0.01)

    endpoint.script(calls("hurry"), "Too late.")
    agent = Agent("hasty", model=endpoint.model(), tools=[hurry])
    run = await (await site.start(agent)).start(agent, "Go")
    events = await listed(run.events())
    assert types(events) == ["tool_call", "interrupt", "answer", "tool_result", "text", "end"]
    assert (events[2].outcome, events[3].status) == ("expired", "rejected")


async def test_a_run_cancelled_with_no_worker_ends_its_stream(site, endpoint, agent):
    endpoint.script(calls("pay", amount=5))
    async with site.engine(agent) as engine:
        paused = await engine.run(agent, "Go")
    run = (await site.start()).get(paused.run_id)
    reading = asyncio.create_task(listed(run.events()))
    await run.cancel()
    events = await reading
    assert types(events) == ["tool_call", "interrupt", "answer", "end"]
    assert (events[2].outcome, events[3].status) == ("withdrawn", "cancelled")

    await site.start(agent)
    assert types(await listed(run.events(events[2].cursor)))[-1] == "end"
    assert await listed(run.events(events[3].cursor)) == []


async def test_a_malformed_start_and_a_termination_each_end_the_stream(site, endpoint, agent):
    endpoint.script(calls("clerk", message="Pay"), calls("pay", amount=5))
    boss = Agent("boss", model=endpoint.model(), tools=[Agent("clerk", model=endpoint.model(), tools=[pay])])
    engine = await site.start(boss)
    await site.client.start_workflow("AgentRun", [1], id="odd", task_queue="bide")
    [end] = await listed(engine.get("odd").events())
    assert end.status == "failed" and "cannot start" in end.error

    paused = await engine.run(boss, "Go")
    await site.client.get_workflow_handle(paused.run_id).terminate(reason="tidying")
    events = await listed(engine.get(paused.run_id).events())
    assert types(events) == ["tool_call", "tool_call", "interrupt", "answer", "end"]
    assert events[-1].status == "cancelled" and "tidying" in events[-1].error


@pytest.mark.parametrize("api", APIS)
async def test_equal_tokens_arrive_as_they_are_written_and_only_once(site, endpoint, api):
    gates = [threading.Event(), threading.Event()]
    endpoint.script(Says(["ha", gates[0], "ha", gates[1]]))
    agent = Agent("joker", model=endpoint.model(api))
    events = []
    async for event in (await site.start(agent)).stream(agent, "Go"):
        events.append(event)
        if event.type == "text":
            gates.pop(0).set()
    assert [each.text for each in events[:-1]] == ["ha", "ha"]
    assert events[-1].content == "haha"


async def test_text_from_a_dropped_attempt_is_taken_back(site, endpoint, agent):
    gate = threading.Event()
    endpoint.script(Says(["The total is 4", gate], then="cut"), "Your total is 52.")
    engine = await site.start(agent)
    run = await engine.start(agent, "Go", session="s", stream=True)
    events = []
    async for event in run.events():
        events.append(event)
        gate.set()
    assert types(events)[:2] == ["text", "restart"]
    assert text_of(events) == events[-1].content == "Your total is 52."
    [turn] = await engine.session("s").prompts()
    assert [each.content for each in turn.output] == ["Your total is 52."]
    # So it is for a reader who left during the first attempt, and comes back after the end.
    assert types(await listed(run.events(events[0].cursor))) == ["restart", "text", "end"]
    assert types(await listed(run.events())) == ["text", "end"]


async def test_text_is_taken_back_when_middleware_rewrites_the_reply_or_the_run_is_cancelled(site, endpoint):
    async def censor(call, next):
        return (await next(call)).model_copy(update={"content": "The code is ****"})

    gate = threading.Event()
    endpoint.script(Says(["The code is 1234", gate]), Says("Half", then="stall"))
    agent = Agent("guard", model=endpoint.model(), middleware=[censor])
    engine = await site.start(agent)
    for kept, status in [("The code is ****", "completed"), ("", "cancelled")]:
        run, events = await engine.start(agent, "Go", stream=True), []
        async for event in run.events():
            events.append(event)
            gate.set() if kept else await run.cancel()
        assert (types(events)[:2], text_of(events), events[-1].status) == (["text", "restart"], kept, status)


async def test_a_reader_leaves_in_the_middle_of_a_reply_and_another_takes_over(site, endpoint, agent):
    gates = [threading.Event(), threading.Event()]
    endpoint.script("First turn.", Says(["Sec", gates[0], "ond 🙂", gates[1], " turn."]))
    engine = await site.start(agent)
    await engine.run(agent, "One", session="s")
    run = await engine.start(agent, "Two", session="s", stream=True)
    elsewhere = (await site.start()).get(run.id)

    events = await read_until(run, lambda seen: text_of(seen) == "Sec")
    assert text_of(await listed(elsewhere.events(follow=False))) == "Sec"
    gates[0].set()
    events += await read_until(elsewhere, lambda seen: text_of(seen) == "ond 🙂", events[-1].cursor)
    gates[1].set()
    await run.result()
    events += await listed(elsewhere.events(events[-1].cursor))
    assert "restart" not in types(events)
    assert text_of(events) == text_of(await listed(run.events())) == "Second 🙂 turn."


async def test_a_reply_longer_than_a_heartbeat_reaches_early_and_late_readers_whole(site, endpoint, agent):
    pieces, gates = [letter * 3_000 for letter in "abc"], [threading.Event() for _ in range(3)]
    endpoint.script(Says([each for pair in zip(pieces, gates, strict=True) for each in pair]))
    run = await (await site.start(agent)).start(agent, "Go", stream=True)
    events = []
    async for event in run.events():
        events.append(event)
        if len(events) == 3:
            late = asyncio.create_task(listed((await site.start()).get(run.id).events()))
        if gates:
            gates.pop(0).set()
    assert [each.text for each in events[:-1]] == pieces
    assert text_of(await late) == "".join(pieces)


@pytest.mark.parametrize("mode", ["tool", "prompted", "native"])
async def test_the_typed_answer_shows_as_it_forms(site, endpoint, mode):
    gates = [threading.Event(), threading.Event()]
    chunks = ['{"town": "Os', gates[0], 'lo", "highs": [20, ', gates[1], "21]}"]
    fenced = Says(["Here:\n```json\n", *chunks, "\n```"])
    endpoint.script({"tool": Says(calls=[Call("final_answer", chunks)]), "prompted": fenced}.get(mode, Says(chunks)))
    agent = Agent("weather", model=endpoint.model(), output=Forecast, output_mode=mode)
    events = []
    async for event in (await site.start(agent)).stream(agent, "Go"):
        events.append(event)
        if event.type == "output" and gates:
            gates.pop(0).set()
    outputs = [each for each in events if each.type == "output"]
    assert [each.output for each in outputs[:2]] == [{"town": "Os"}, {"town": "Oslo", "highs": [20]}]
    assert [each.output for each in outputs if each.final] == [{"town": "Oslo", "highs": [20, 21]}]
    assert set(types(events)) <= {"text", "output", "end"}
    assert events[-1].output == Forecast(town="Oslo", highs=[20, 21])


async def test_a_refused_final_answer_shows_as_a_failed_call_and_a_list_is_unwrapped(site, endpoint):
    gate = threading.Event()
    right = Says(calls=[Call("final_answer", ['{"value": [1, ', gate, "2]}"])])
    endpoint.script(calls("final_answer", value="many"), right)
    agent = Agent("counter", model=endpoint.model(), output=list[int])
    events = []
    async for event in (await site.start(agent)).stream(agent, "Go"):
        events.append(event)
        if event.type == "output" and event.output == [1]:
            gate.set()
    assert [each.status for each in events if each.type == "tool_result"] == ["error"]
    assert events[-1].output == [1, 2]


async def test_a_compaction_shows_before_the_reply_that_needed_it(site, endpoint):
    def read() -> str:
        """Read a long page."""
        return "x" * 20_000

    endpoint.script(calls("read"), CONTEXT_FULL, "Done.")
    agent = Agent("reader", model=endpoint.model(), tools=[read])
    run = await (await site.start(agent)).start(agent, "Go")
    events = await listed(run.events())
    assert types(events) == ["tool_call", "tool_result", "compaction", "text", "end"]
    assert events[2].results_cut_to < len(events[1].content) == 20_000
    await assert_resumes_anywhere(run, events)


async def test_a_retried_run_goes_on_past_its_failure(site, endpoint, agent):
    endpoint.script(calls("echo", text="a"), Raw(400, "no"), "Mended.")
    run = await (await site.start(agent)).start(agent, "Go")
    first = await listed(run.events())
    assert types(first) == ["tool_call", "tool_result", "end"]
    assert (first[-1].status, first[-1].usage.total_tokens) == ("failed", 15)
    assert await listed(run.events(first[-1].cursor)) == []
    with pytest.raises(ProviderError, match=re.escape(first[-1].error)):
        await run.result()

    await run.retry()
    rest = await listed(run.events(first[-1].cursor))
    assert types(rest) == ["text", "end"]
    assert await listed(run.events()) == first[:-1] + rest
    await assert_resumes_anywhere(run, first[:-1] + rest)


async def test_a_cursor_that_is_damaged_or_foreign_is_refused(site, endpoint, agent):
    endpoint.script(lambda request: "Hello")
    engine = await site.start(agent)
    run, other = [await engine.start(agent, "Go") for _ in range(2)]
    cursor, foreign = [(await listed(each.events()))[0].cursor for each in (run, other)]
    changed = [cursor[:i] + ("B" if letter == "A" else "A") + cursor[i + 1 :] for i, letter in enumerate(cursor)]
    for bad in [foreign, cursor[:-1], cursor + "A", "7", 7, "é", "_" * 100_000, "AgAA" * 5_000, *changed]:
        with pytest.raises(ConfigurationError, match=f"no cursor of run '{run.id}'"):
            await anext(run.events(bad))
    assert types(await listed(run.events(f" {cursor}\r\n"))) == ["end"]
    assert types(await listed(run.events(""))) == ["text", "end"]
    with pytest.raises(RunNotFoundError):
        await anext(engine.get("nobody").events())


def assert_causal(events):
    """Each call's events come in order, and all that a subagent does lies between its call and its result."""
    stages, calls_of, said_by = {}, {}, {}
    for event in events:
        if event.type == "tool_call":
            stages[event.arguments.get("amount") or event.arguments.get("message") or event.call_id] = ["tool_call"]
            calls_of[event.call_id] = event.arguments
        elif event.type in ("interrupt", "answer"):
            arguments = event.shown if event.type == "answer" else event.interrupt.arguments
            stages[arguments["amount"]].append(event.type)
        elif event.type == "tool_result":
            arguments = calls_of.pop(event.call_id)
            so_far = stages.pop(arguments.get("amount") or arguments.get("message") or event.call_id)
            assert so_far == (["tool_call", "interrupt", "answer"] if event.name == "pay" else ["tool_call"])
        if event.type == "text":  # Each agent says the message that it was called with.
            said_by[event.subagent] = said_by.get(event.subagent, "") + event.text
        if event.subagent and (said := re.match(r"<(.*?)>", said_by.get(event.subagent, ""))):
            assert said[1] in stages
    assert not stages
    assert types(events).index("end") == len(events) - 1


def improvise(seed):
    """A model that delegates, pays and echoes at random, but the same for the same request."""

    def reply(request):
        task, done = request.transcript[0][1], len(request.results)
        dice = random.Random(f"{seed} {task} {done}")
        words = [f"<{task}>", " at ", str(done)]
        if done >= (5 if task == "top" else 2):
            return Says(words)
        chosen = [dice.choice(sorted(request.tools)) for _ in range(dice.randint(1, 3))]
        arguments = {"pay": lambda _: {"amount": dice.randrange(1, 10**9)}, "echo": lambda _: {"text": "x"}}
        made = [
            Call(name, arguments.get(name, lambda i: {"message": f"{task}.{done}.{i}"})(i))
            for i, name in enumerate(chosen)
        ]
        return Says(words, made)

    return reply


async def test_a_tree_of_agents_can_be_left_and_rejoined_at_every_event(site, endpoint, short_executions):
    endpoint.script(improvise(seed=1))
    clerk = Agent("clerk", model=endpoint.model(), tools=[pay, echo])
    manager = Agent("manager", model=endpoint.model(), tools=[clerk, pay])
    boss = Agent("boss", model=endpoint.model(), tools=[manager, echo, pay])
    client = await site.start()

    async def hop(run):
        seen = []
        while not seen or seen[-1].type != "end":
            seen += await read_until(run, bool, seen[-1].cursor if seen else None)
        return seen

    async with site.engine(boss) as engine:
        run = client.get((await engine.start(boss, "top", stream=True)).id)
        hopping, live = asyncio.create_task(hop(run)), []
        async for event in run.events():
            live.append(event)
            if event.type == "interrupt":
                await run.resume(event.interrupt.id)
    late = await listed(run.events())

    def facts(events):
        return sorted(each.model_dump_json(exclude={"cursor"}) for each in events if each.type != "text")

    assert {each.agent for each in late if each.type == "interrupt"} >= {"manager", "clerk"}
    assert all((each.subagent is None) == (each.agent == "boss") for each in late)
    assert len(await site.histories(run.id)) > 1
    for events in (live, await hopping, late):
        assert_causal(events)
        assert facts(events) == facts(late)
        for reply in (each for each in late if each.type == "text"):
            assert text_of(each for each in events if getattr(each, "reply_id", "") == reply.reply_id) == reply.text
    for place, event in enumerate(late[:-1]):
        following = await read_until(run, lambda seen: len(seen) == 3 or seen[-1].type == "end", event.cursor)
        assert following == late[place + 1 : place + 4]
    assert await listed(run.events(late[-1].cursor)) == []


async def test_cancelling_a_tree_withdraws_its_interrupts_before_their_results(site, endpoint):
    endpoint.script(calls("clerk", message="Pay"), calls("pay", amount=5))
    boss = Agent("boss", model=endpoint.model(), tools=[Agent("clerk", model=endpoint.model(), tools=[pay])])
    run, events = await (await site.start(boss)).start(boss, "Go"), []
    async for event in run.events():
        events.append(event)
        if event.type == "interrupt":
            await run.cancel()
    assert_causal(events)
    assert [each.agent for each in events if each.type == "tool_result"] == ["clerk", "boss"]
    assert events[-1].status == "cancelled"


async def test_what_retention_has_left_can_be_read(site, endpoint, short_executions):
    async def forget(workflow_id, execution):
        target = WorkflowExecution(workflow_id=workflow_id, run_id=execution)
        request = DeleteWorkflowExecutionRequest(namespace=site.namespace, workflow_execution=target)
        await site.client.workflow_service.delete_workflow_execution(request)

        async def gone():
            try:
                await site.client.get_workflow_handle(workflow_id, run_id=execution).describe()
            except RPCError:
                return True

        await until(gone)

    endpoint.script(*[calls("echo", text=str(n)) for n in range(4)], calls("clerk", message="Hi"), "Hello.", "Done.")
    boss = Agent("boss", model=endpoint.model(), tools=[echo, Agent("clerk", model=endpoint.model())])
    run = await (await site.start(boss)).start(boss, "Go")
    whole = await listed(run.events())
    first = min(await site.histories(run.id), key=lambda each: each.events[0].event_time.ToDatetime())
    subagent = next(each.subagent for each in whole if each.subagent)
    await asyncio.gather(forget(run.id, first.run_id), forget(subagent, ""))

    left, own = await listed(run.events()), [each for each in whole if not each.subagent]
    assert 4 < len(left) < len(own) and left == own[-len(left) :]
    with pytest.raises(RunNotFoundError, match="retention"):
        await anext(run.events(whole[0].cursor))


class Stamp(PayloadCodec, WithSerializationContext):
    """Refuses a payload in any context but the one that it was written in, as a key for each would."""

    def __init__(self, context=None, decoded=None):
        # The SDK's own workers disagree about an activity's id, so no codec can depend on that.
        names = ("workflow_id", "activity_type", "activity_task_queue", "is_local")
        self.context = repr([getattr(context, name, None) for name in names]).encode()
        self.decoded = [] if decoded is None else decoded

    def with_context(self, context):
        return Stamp(context, self.decoded)

    async def encode(self, payloads):
        return [Payload(metadata={"for": self.context}, data=each.SerializeToString()) for each in payloads]

    async def decode(self, payloads):
        self.decoded += [each.data for each in payloads]
        assert [each.metadata["for"] for each in payloads] == [self.context] * len(payloads)
        return [Payload.FromString(each.data) for each in payloads]


async def test_a_codec_gets_the_context_that_each_payload_was_written_in(site, endpoint):
    gate = threading.Event()
    work = Says(calls=[Call("pay", {"amount": 5}), Call("echo", {"text": "a"})])
    endpoint.script(calls("clerk", message="Pay"), work, Says(["Pa", gate, "id."]), "Done.")
    boss = Agent("boss", model=endpoint.model(), tools=[Agent("clerk", model=endpoint.model(), tools=[pay, echo])])
    engine, events = await site.start(boss, codec=Stamp()), []
    async for event in engine.stream(boss, "Go"):
        events.append(event)
        if event.type == "interrupt":
            await engine.get(event.run_id).resume(event.interrupt.id)
        if event.type == "text":
            gate.set()
    assert_causal(events)
    assert text_of(events) == "Paid.Done."


async def test_rejoining_near_the_end_decodes_no_earlier_result(site, endpoint, agent):
    endpoint.script(*[calls("echo", text=f"step {n}") for n in range(5)], "Done.")
    run = await (await site.start(agent, codec=Stamp())).start(agent, "Go")
    events, codec = await listed(run.events()), Stamp()
    again = (await site.start(codec=codec)).get(run.id)
    assert await listed(again.events(events[-3].cursor)) == events[-2:]
    results = b"".join(each for each in codec.decoded if b'"entries"' in each)
    assert set(re.findall(rb"step \d", results)) == {b"step 4"}


async def test_readers_share_one_poll_which_stops_at_a_pause_and_leave_no_task(site, endpoint, agent):
    gate = threading.Event()
    endpoint.script(Says(["Paying", gate], [Call("pay", {"amount": 5})]))
    run = await (await site.start(agent)).start(agent, "Go", stream=True)
    readers = [run.events() for _ in range(5)]
    assert [(await anext(each)).text for each in readers] == ["Paying"] * 5
    assert reader_tasks().count("Watch._keep") == 1

    gate.set()
    for reader in readers:
        assert types([await anext(reader), await anext(reader)]) == ["tool_call", "interrupt"]
    waiting = asyncio.ensure_future(anext(readers[0]))
    assert set(await until(reader_tasks)) == {"Feed._fetch"}

    waiting.cancel()
    await asyncio.wait([waiting])
    for reader in readers:
        await reader.aclose()
    assert reader_tasks() == []


async def test_streaming_adds_nothing_to_the_history(site, endpoint, agent):
    gate = threading.Event()
    endpoint.script(Says(["a", gate, "b"]), "ab")
    engine = await site.start(agent)
    async for _ in engine.stream(agent, "Go", id="streamed"):
        gate.set()
    await engine.run(agent, "Go", id="plain")
    streamed, plain = [await site.client.get_workflow_handle(each).fetch_history() for each in ("streamed", "plain")]
    assert len(streamed.events) == len(plain.events)


async def test_a_reader_rides_out_a_restart_of_the_server(tmp_path, endpoint, agent):
    endpoint.script(calls("pay", amount=5), "Done.")
    async with AsyncExitStack() as first:
        server = await first.enter_async_context(embedded_server(tmp_path / "home"))
        async with Site(server.address, "default", tmp_path) as site:
            async with site.engine(agent) as engine:
                paused = await engine.run(agent, "Go")
            events = (await site.start()).get(paused.run_id).events()
            assert types([await anext(events), await anext(events)]) == ["tool_call", "interrupt"]
            rest = asyncio.create_task(listed(events))
            await until(reader_tasks)
            await first.aclose()
            async with embedded_server(tmp_path / "home"), site.engine(agent) as engine:
                await engine.get(paused.run_id).resume(paused.interrupts[0].id)
                assert types(await rest) == ["answer", "tool_result", "text", "end"]
