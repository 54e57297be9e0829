"""Runs are started, answered and read with nothing but Temporal's own client or command line."""

import asyncio
import json

import pytest
from temporalio.api.common.v1 import Payload
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.client import WorkflowFailureError
from temporalio.common import RawValue

from bide import Agent, ConfigurationError, tool
from bide.worker.binary import temporal_binary
from tests.endpoint import calls
from tests.site import asked, listed, until

START = {"agent": "support", "message": "Refund order 7"}


def raw(data, encoding=b"json/plain"):
    return RawValue(Payload(metadata={"encoding": encoding} if encoding else {}, data=data))


@pytest.fixture
def refunds():
    return []


@pytest.fixture
async def engine(site, endpoint, refunds):
    @tool(approval=True)
    async def refund(amount: int) -> str:
        refunds.append(amount)
        return "sent"

    endpoint.script(calls("refund", amount=250), "Refunded.")
    return await site.start(Agent("support", model=endpoint.model(), tools=[refund]))


def start(site, *args):
    return site.client.start_workflow("AgentRun", args=args, id="order-7", task_queue="bide")


async def temporal(site, *words):
    where = ["--address", site.address, "--namespace", site.namespace, "--output", "json"]
    process = await asyncio.create_subprocess_exec(await temporal_binary(), *words, *where, stdout=-1)
    printed, _ = await process.communicate()
    assert process.returncode == 0
    return json.loads(printed or "null")


async def test_a_plain_client_starts_answers_and_reads_a_run(site, engine, refunds):
    handle = await start(site, {**START, "user_id": "ada", "from_a_later_release": 1})
    [interrupt] = await until(lambda: listed(engine.pending(agent="support", user_id="ada")))
    assert interrupt.id in str((await (await handle.describe()).memo())["Waiting for"])
    await handle.signal("resume", {"interrupt_id": interrupt.id, "arguments": {"amount": 100}, "by": "finance"})
    result = await handle.result()
    assert (result["status"], result["content"], refunds) == ("completed", "Refunded.", [100])


async def test_the_temporal_command_starts_answers_and_reads_a_run(site, engine, endpoint, refunds):
    run = ["--workflow-id", "order-7"]
    await temporal(
        site, "workflow", "start", *run, "--type", "AgentRun", "--task-queue", "bide", "--input", json.dumps(START)
    )
    [interrupt] = await asked(engine.get("order-7"))
    answer = json.dumps({"interrupt_id": interrupt.id, "reason": "Too much"})
    await temporal(site, "workflow", "signal", *run, "--name", "reject", "--input", answer)
    assert (await temporal(site, "workflow", "result", *run))["result"]["content"] == "Refunded."
    assert "Too much" in endpoint.requests[-1].results[0]
    assert not refunds


@pytest.mark.parametrize(
    "args",
    [
        [],
        [START, START],
        ["Refund order 7"],
        [None],
        [raw(b"{agent: support")],
        [raw(b"\xff\x00", b"binary/plain")],
        [raw(b"{}", b"unheard/of")],
        [{"agent": "support"}],
        [{"message": "Hello"}],
        [{"agent": "support", "message": 7}],
        [{**START, "labels": ["a"]}],
        [{**START, "user_id": "x" * 5_000}],
        [{**START, "resumed": {}}],
    ],
    ids=lambda args: ascii(args)[:50],
)
async def test_a_malformed_start_fails_the_run_and_says_why(site, engine, endpoint, args):
    handle = await start(site, *args)
    with pytest.raises(WorkflowFailureError) as raised:
        await asyncio.wait_for(handle.result(), 20)
    assert raised.value.cause.type == "ConfigurationError"
    with pytest.raises(ConfigurationError, match=r"message|user_id"):
        await engine.get("order-7").result()
    assert not endpoint.requests


async def test_malformed_signals_change_nothing(site, engine, endpoint, refunds):
    handle = await start(site, START)
    run = engine.get("order-7")
    [interrupt] = await asked(run)
    good = {"interrupt_id": interrupt.id}
    junk = [
        [],
        [good, good],
        [None],
        [interrupt.id],
        [[good]],
        [{}],
        [{"interrupt_id": 7}],
        [{"interrupt_id": "unknown"}],
        [{**good, "by": {"name": "x"}}],
        [{**good, "arguments": [1]}],
        [{"message": ""}],
        [{"message": [{"type": "video"}]}],
        [raw(b"{")],
        [raw(b"")],
        [raw(b"\xff\xfe")],
        [raw(b"[" * 5_000 + b"]" * 5_000)],
        [raw(b'{"interrupt_id": "\\ud800"}')],
        [raw(b"\x00", b"binary/plain")],
        [raw(b"\x00", b"binary/protobuf")],
        [raw(b"\x00", b"binary/encrypted")],
        [raw(b"{}", None)],
    ]
    signals = [(name, args) for name in ("resume", "reject", "send", "bulletin", "verdict") for args in junk]
    signals += [("resume", [{**good, "value": False}]), ("resume", [{**good, "arguments": {"amount": "all"}}])]
    signals += [("approve", [good]), ("verdict", [{**good, "outcome": "approved", "at": "2030-01-01T00:00:00Z"}])]
    for name, args in signals:
        await handle.signal(name, args=args)
    assert (await run.state()).interrupts == [interrupt]

    await run.resume(interrupt.id, arguments={"amount": 1})
    assert ((await run.result()).content, refunds) == ("Refunded.", [1])
    assert [role for role, _ in endpoint.requests[-1].transcript] == ["user", "assistant", "tool"]
    await site.replay()


async def test_a_waiting_caller_follows_an_operators_reset(site, endpoint):
    endpoint.script(lambda request: "Done." if request.results else calls("post"))
    engine = await site.start(Agent("clerk", model=endpoint.model(), tools={"post": tool(approval=True)(lambda: "ok")}))
    run = await engine.start("clerk", "Go")
    waiting = asyncio.create_task(run.result())
    [before] = await asked(run)
    reset = {"workflow_execution": {"workflow_id": run.id}, "workflow_task_finish_event_id": 4, "request_id": "1"}
    await site.client.workflow_service.reset_workflow_execution(
        ResetWorkflowExecutionRequest(namespace=site.namespace, **reset)
    )
    [after] = await asked(run)
    assert after.id != before.id
    await run.resume(after.id)
    assert (await waiting).content == "Done."
