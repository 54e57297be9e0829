"""Conversations that bide keeps: one writer at a time, no turn lost, on both databases."""

import asyncio
import json
import subprocess
import sys
import threading

import pytest

from bide import (
    Agent,
    ConfigurationError,
    ProviderError,
    RunCancelledError,
    RunConflictError,
    RunSuspendedError,
    SessionBusyError,
    ToolContext,
    tool,
)
from tests.endpoint import APIS, Call, Raw, Says, calls
from tests.site import asked, listed

both_stores = pytest.mark.parametrize("store", ["sqlite", "postgresql"], indirect=True)


@pytest.fixture
def store(request, site):
    if request.param == "postgresql":
        site.store = request.getfixturevalue("postgres").database()


@tool(approval=True)
def pay():
    return "paid"


def obey(request):
    role, text = request.transcript[-1]
    return calls("pay") if (role, text) == ("user", "Pay") else f"Re: {text}"


@pytest.fixture
def clerk(endpoint):
    endpoint.script(obey)
    return Agent("clerk", model=endpoint.model(), tools=[pay])


async def said(engine):
    return [prompt.content[0].text for prompt in await engine.session("s").prompts()]


async def start_at_once(engines, **options):
    starts = (engines[n % 2].start("clerk", f"Turn {n}", session="s", **options) for n in range(6))
    return await asyncio.gather(*starts, return_exceptions=True)


@both_stores
async def test_a_conversation_outlives_its_worker_until_it_is_deleted(site, store, clerk, endpoint):
    async with site.engine(clerk) as engine:
        first = await engine.run(clerk, "One", session="s")
        await engine.run(clerk, "Elsewhere", session="S")
    engine = await site.start(clerk)
    second = await engine.run(clerk, "Two", session="s")

    assert endpoint.requests[-1].transcript == [("user", "One"), ("assistant", "Re: One"), ("user", "Two")]
    assert await (await site.start()).session("s").prompts() == [first.prompt, second.prompt]
    assert (len(second.messages), second.iterations, second.metadata.usage.total_tokens) == (4, 1, 15)

    await engine.session("s").delete()
    await engine.session("s").delete()
    assert await said(engine) == []
    await engine.run(clerk, "Three", session="s")
    assert endpoint.requests[-1].transcript == [("user", "Three")]


@both_stores
@pytest.mark.parametrize("earlier", [[], ["Pay"]], ids=["new", "after a terminate"])
async def test_of_many_starts_at_once_one_writes_and_the_rest_learn_which(site, store, clerk, endpoint, earlier):
    engines = [await site.start(clerk), await site.start()]
    for message in earlier:
        paused = await engines[0].run(clerk, message, session="s")
        refusals = await start_at_once(engines)
        assert all(type(each) is RunSuspendedError and paused.run_id in str(each) for each in refusals)
        await site.client.get_workflow_handle(paused.run_id).terminate()
    gate = threading.Event()
    endpoint.script(Says([gate, "Done."]))
    outcomes = await start_at_once(engines)
    [run] = [each for each in outcomes if not isinstance(each, Exception)]
    gate.set()
    await run.result()

    assert all(type(each) is SessionBusyError and run.id in str(each) for each in outcomes if each is not run)
    assert await said(engines[1]) == [*earlier, f"Turn {outcomes.index(run)}"]


@both_stores
async def test_turns_that_queue_at_once_behind_a_parked_run_follow_when_it_is_terminated(site, store, clerk, endpoint):
    engines = [await site.start(clerk), await site.start()]
    paused = await engines[0].run(clerk, "Pay", session="s")
    runs = await start_at_once(engines, if_busy="queue")
    assert len(endpoint.requests) == 1
    await site.client.get_workflow_handle(paused.run_id).terminate()
    results = await asyncio.gather(*(run.result() for run in runs))

    first, *turns = await said(engines[1])
    assert (first, sorted(turns)) == ("Pay", [f"Turn {n}" for n in range(6)])
    whole = max((each.messages for each in results), key=len)
    assert [each.content for each in whole[3:]] == [text for turn in turns for text in (turn, f"Re: {turn}")]


@both_stores
async def test_a_parked_run_holds_its_session_and_queued_turns_follow_in_order(site, store, clerk):
    engine = await site.start(clerk)
    paused = await engine.run(clerk, "Pay", session="s")
    with pytest.raises(RunSuspendedError, match=paused.run_id):
        await engine.start(clerk, "Hello?", session="s")
    with pytest.raises(SessionBusyError, match="not deleted"):
        await engine.session("s").delete()
    queued = [await engine.start(clerk, f"Turn {n}", session="s", if_busy="queue") for n in range(4)]
    await queued[1].cancel()
    with pytest.raises(RunCancelledError):
        await queued[1].result()
    assert await said(engine) == ["Pay"]

    await engine.get(paused.run_id).resume(paused.interrupts[0].id)
    last = await queued[-1].result()

    assert await said(engine) == ["Pay", "Turn 0", "Turn 2", "Turn 3"]
    assert [each.content for each in last.messages[2:5]] == ["paid", "Re: paid", "Turn 0"]


@both_stores
async def test_replace_cancels_the_holder_and_those_who_wait(site, store, clerk, endpoint):
    engine = await site.start(clerk)
    paused = await engine.run(clerk, "Pay", session="s")
    waiting = await engine.start(clerk, "Next", session="s", if_busy="queue")
    await engine.run(clerk, "Forget it", session="s", if_busy="replace")

    for run in (engine.get(paused.run_id), waiting):
        assert (await run.state()).status == "cancelled"
    assert "stopped while this call waited" in endpoint.requests[-1].results[0]
    assert [each.transcript[-1][1] for each in endpoint.requests] == ["Pay", "Forget it"]


async def test_of_replacements_at_once_the_last_gets_the_session(site, clerk):
    engine = await site.start(clerk)
    runs = await asyncio.gather(*(engine.start(clerk, "Pay", session="s", if_busy="replace") for _ in range(4)))
    outcomes = await asyncio.gather(*(run.wait() for run in runs), return_exceptions=True)

    assert any(getattr(each, "status", None) == "interrupted" for each in outcomes)
    assert sorted([(await run.state()).status for run in runs]) == ["cancelled"] * 3 + ["interrupted"]


async def test_plain_temporal_starts_obey_the_one_writer(site, clerk):
    engine = await site.start(clerk)
    paused = await engine.run(clerk, "Pay", session="s")
    for if_busy in ("fail", "queue", "replace"):
        start = {"agent": "clerk", "message": if_busy, "session": "s", "if_busy": if_busy}
        await site.client.start_workflow("AgentRun", start, id=if_busy, task_queue="bide")
        if if_busy == "fail":
            with pytest.raises(RunSuspendedError, match=paused.run_id):
                await engine.get("fail").result()
        elif if_busy == "queue":
            await engine.get(paused.run_id).reject(paused.interrupts[0].id)
            await engine.get("queue").result()
            await engine.run(clerk, "Pay", session="s")

    assert (await engine.get("replace").result()).content == "Re: replace"
    assert await said(engine) == ["Pay", "queue", "Pay", "replace"]


async def test_a_run_that_reuses_the_id_of_a_sessions_last_writer_does_not_hold_it(site, endpoint):
    endpoint.script("Hello, Ann.", calls("post"), "Hello again.")
    engine = await site.start(Agent("clerk", model=endpoint.model(), tools={"post": tool(approval=True)(lambda: "ok")}))
    for session in ("ann", "bob"):
        start = {"agent": "clerk", "message": "Hi", "session": session}
        await site.client.start_workflow("AgentRun", start, id="chat", task_queue="bide")
        await engine.get("chat").wait()

    assert (await engine.run("clerk", "Hi", session="ann", if_busy="replace")).content == "Hello again."
    assert (await engine.get("chat").state()).status == "interrupted"


@both_stores
async def test_a_terminated_run_lets_go_and_its_open_call_is_unknown(site, store, clerk, endpoint):
    engine = await site.start(clerk)
    paused = await engine.run(clerk, "Pay", session="s")
    await site.client.get_workflow_handle(paused.run_id).terminate()
    await engine.run(clerk, "Hello", session="s")
    again = await engine.run(clerk, "Pay", session="s")

    assert [each.status for each in again.messages if each.role == "tool"] == ["unknown"]
    assert "may have gone through" in again.interrupts[0].reason
    assert await said(engine) == ["Pay", "Hello", "Pay"]


async def test_after_a_cancel_the_next_turn_is_told_the_truth_about_each_call(site, endpoint):
    running = asyncio.Event()

    async def slow():
        running.set()
        await asyncio.Event().wait()

    endpoint.script(Says(calls=[Call("quick"), Call("slow"), Call("pay")]), "Fine.")
    agent = Agent("clerk", model=endpoint.model(), tools={"quick": lambda: "found", "slow": slow, "pay": pay})
    engine = await site.start(agent)
    run = await engine.start(agent, "Go", session="s")
    await asked(run)
    await running.wait()
    async for event in run.events():
        if event.type == "tool_result":
            break
    await run.cancel()
    result = await engine.run(agent, "Well?", session="s")

    with pytest.raises(RunCancelledError):
        await run.result()
    assert [each.status for each in result.messages if each.role == "tool"] == ["ok", "unknown", "cancelled"]
    assert endpoint.requests[-1].results[0] == "found"
    assert await listed(engine.pending()) == []


@both_stores
async def test_a_call_that_ended_unknown_keeps_its_key_and_needs_approval_anew(site, store, endpoint):
    keys = []

    @tool(approval=True, timeout=0.5)
    async def charge(ctx: ToolContext, amount: float, currency: str = "EUR"):
        keys.append(ctx.idempotency_key)
        if len(keys) == 1:
            await asyncio.Event().wait()

    engine = await site.start(Agent("clerk", model=endpoint.model(), tools=[charge]))
    warned, statuses = [], []
    for arguments in ({"amount": 5}, {"amount": 6}, {"currency": "EUR", "amount": 5.0}, {"amount": 5}):
        endpoint.script(calls("charge", **arguments), "Done.")
        run = await engine.start("clerk", "Charge", session="s")
        [interrupt] = (await run.wait()).interrupts
        warned.append("may have gone through" in interrupt.reason)
        await run.resume(interrupt.id)
        statuses.append((await run.result()).tool_results[0].status)

    assert statuses == ["unknown", "ok", "ok", "ok"]
    assert warned == [False, False, True, False]
    assert [keys.index(key) for key in keys] == [0, 1, 0, 3]


@both_stores
async def test_the_same_id_twice_is_one_turn_and_other_input_disturbs_nothing(site, store, clerk, endpoint):
    engine = await site.start(clerk)
    await asyncio.gather(*(engine.run(clerk, "One", id="one", session="s") for _ in range(3)))
    rivals = (engine.run(clerk, text, id="two", session="s") for text in ("Pay", ["Pay"], "Pay", ["Pay"]))
    outcomes = await asyncio.gather(*rivals, return_exceptions=True)
    assert sum(isinstance(each, RunConflictError) for each in outcomes) == 2

    assert (await engine.run(clerk, "One", id="one", session="s")).content == "Re: One"
    with pytest.raises(RunSuspendedError):
        await engine.start(clerk, "Three", session="s")
    assert await said(engine) == ["One", "Pay"]
    assert len(endpoint.requests) == 2


@both_stores
async def test_a_failed_turn_can_be_retried_until_the_session_moves_on(site, store, clerk, endpoint):
    engine = await site.start(clerk)
    runs = []
    for message in ("One", "Two"):
        endpoint.script(Raw(400, "no"))
        runs.append(await engine.start(clerk, message, session="s"))
        with pytest.raises(ProviderError):
            await runs[-1].result()
    with pytest.raises(RunConflictError, match="moved on"):
        await runs[0].retry()

    endpoint.script(calls("pay"), "Paid.", "Bye.")
    await runs[1].retry()
    paused = await runs[1].wait()
    with pytest.raises(RunSuspendedError):
        await engine.start(clerk, "Three", session="s")
    await runs[1].resume(paused.interrupts[0].id)
    await runs[1].result()
    last = await engine.run(clerk, "Three", session="s")

    assert [each.content for each in last.messages] == ["One", "Two", "", "paid", "Paid.", "Three", "Bye."]


async def test_the_provider_can_change_between_turns_and_reasoning_goes_only_home(site, endpoint):
    agent = Agent("clerk", model=[endpoint.model(api) for api in APIS], tools={"look": lambda: "seen"})
    engine = await site.start(agent)
    for turn, api in enumerate(APIS * 2):
        endpoint.script(Says(calls=[Call("look")], reasoning=f"thought in {api}."), "Done.")
        result = await engine.run(agent, "Look", session="s", model=f"{api}:test")

        request = endpoint.requests[-2]
        assert (request.api, result.metadata.provider, request.results) == (api, api, ["seen"] * turn)
        assert [each for each in APIS if f"thought in {each}." in json.dumps(request.body)] == [api] * (turn > 2)


@pytest.mark.parametrize("api", APIS)
async def test_an_empty_reply_or_one_cut_off_while_thinking_spoils_no_later_turn(site, endpoint, api):
    endpoint.script(Says(""), Says(reasoning="Half a thought", finish="length"), "Hello.")
    engine = await site.start(Agent("clerk", model=endpoint.model(api)))
    results = [await engine.run("clerk", "Hi", session="s") for _ in range(3)]

    outcomes = [(each.content, each.metadata.finish_reason) for each in results]
    assert outcomes == [("", "stop"), ("", "length"), ("Hello.", "stop")]
    assert "Half a thought" not in json.dumps(endpoint.requests[-1].body)


FIVE_SESSIONS = """
import asyncio, sys
from bide import Agent, Engine
from bide.testing import ScriptedModel, says

async def main():
    agent = Agent("clerk", model=ScriptedModel(*[says("Hello.")] * 5))
    print("ready", flush=True)
    input()
    async with Engine(agent, task_queue=sys.argv[1]) as engine:
        await asyncio.gather(*(engine.run(agent, "Hi", session=f"{sys.argv[1]}{n}") for n in range(5)))

asyncio.run(main())
"""


@both_stores
async def test_four_processes_open_an_empty_store_at_once(site, store):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": site.env}
    processes = [await asyncio.create_subprocess_exec(sys.executable, "-c", FIVE_SESSIONS, n, **pipes) for n in "abcd"]
    try:
        assert [await each.stdout.readline() for each in processes] == [b"ready\n"] * 4
        written = await asyncio.gather(*(each.communicate(b"\n") for each in processes))
    finally:
        for each in processes:
            if each.returncode is None:
                each.kill()

    assert [each.returncode for each in processes] == [0] * 4, b"".join(errors for _, errors in written).decode()
    client = await site.start()
    assert [len(await client.session(f"{name}{n}").prompts()) for name in "abcd" for n in range(5)] == [1] * 20


async def test_mistakes_about_sessions_are_named(site, clerk):
    engine, storeless = await site.start(clerk), await site.start(store=None)
    for options, message in [
        ({"session": ""}, "session"),
        ({"session": 7}, "session: Input should be a valid string"),
        ({"session": "s", "if_busy": "wait"}, "'fail', 'queue' or 'replace'"),
        ({"session": "s", "prompts": [{"content": "Hi"}]}, "not both"),
    ]:
        with pytest.raises(ConfigurationError, match=message):
            await engine.start(clerk, "Hi", **options)
    with pytest.raises(ConfigurationError, match="not 7"):
        engine.session(7)
    with pytest.raises(ConfigurationError, match="BIDE_STORE"):
        await storeless.start("clerk", "Hi", session="s")
