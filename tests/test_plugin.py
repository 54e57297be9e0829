"""A team with its own Temporal worker adds bide's agents, and calls them from its workflows."""

import asyncio
from dataclasses import replace

import pytest
from temporalio.client import Client, WorkflowFailureError
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import DataConverter, ExternalStorage, StorageDriver, StorageDriverClaim
from temporalio.exceptions import CancelledError
from temporalio.worker import Replayer, Worker

from bide import Agent, ConfigurationError, RunCancelledError, tool
from bide.codec import AESGCMCodec
from bide.plugin import BidePlugin, run_agent
from tests.endpoint import Raw, calls
from tests.site import asked, listed, until
from tests.team_workflows import WORKFLOWS, Ask, Assess, Claim, Impatient

CODEC = AESGCMCodec(b"k" * 32)
PARENT = {"id": "parent", "task_queue": "team"}


@tool(approval=True)
async def refund() -> str:
    return "sent"


@pytest.fixture
def support(endpoint):
    endpoint.script(lambda request: "Refunded." if request.results else calls("refund"))
    return Agent("support", model=endpoint.model(), tools=[refund])


async def team_worker(site, agent, converter=DataConverter.default, **options):
    plugin = BidePlugin([agent], store=site.store, **options)
    client = await Client.connect(site.address, namespace=site.namespace, data_converter=converter, plugins=[plugin])
    return Worker(client, task_queue="team", workflows=WORKFLOWS)


async def test_a_workflow_awaits_a_typed_answer_through_an_approval_and_a_restart(site, endpoint):
    assessor = Agent("assessor", model=endpoint.model(), tools=[refund], output=Claim)
    endpoint.script(calls("refund"), calls("final_answer", cents=100))
    engine = await site.start(codec=CODEC)
    async with await team_worker(site, assessor, pydantic_data_converter, codec=CODEC) as worker:
        handle = await worker.client.start_workflow(Assess.run, Claim(cents=1), **PARENT)
        [interrupt] = await until(lambda: listed(engine.pending(user_id="ada")))
    await engine.get(interrupt.run_id).resume(interrupt.id)
    async with await team_worker(site, assessor, pydantic_data_converter, codec=CODEC):
        assert await handle.result() == 101  # The validator was applied once.
    assert b"cents" not in await site.recorded()
    plugin = BidePlugin(store=site.store, codec=CODEC)
    replayer = Replayer(workflows=WORKFLOWS, data_converter=pydantic_data_converter, plugins=[plugin])
    await replayer.replay_workflow(await handle.fetch_history())


async def test_large_values_pass_both_ways_with_the_plugin_on_the_worker_alone(site, endpoint, support):
    endpoint.script("y" * 3_000_000)
    async with Worker(
        site.client, task_queue="team", workflows=WORKFLOWS, plugins=[BidePlugin(support, store=site.store)]
    ):
        # The team's own values stay in history, where its other clients can read them.
        args = [5_000_000, {"context": "z" * 100_000}]
        assert await site.client.execute_workflow(Ask.run, args=args, **PARENT) == 3_000_000
    assert len(endpoint.requests[0].transcript[0][1]) == 5_000_000


async def test_the_teams_own_storage_and_codec_are_kept(site, endpoint, support):
    class Shelf(StorageDriver):
        kept = []

        def name(self):
            return "shelf"

        async def store(self, context, payloads):
            self.kept += payloads
            return [StorageDriverClaim({"at": str(self.kept.index(each))}) for each in payloads]

        async def retrieve(self, context, claims):
            return [self.kept[int(each.claim_data["at"])] for each in claims]

    converter = replace(DataConverter.default, payload_codec=CODEC, external_storage=ExternalStorage([Shelf()]))
    endpoint.script("Hello")
    async with await team_worker(site, support, converter) as worker:
        args = [1, {"context": "z" * 300_000, "id": "child"}]
        assert await worker.client.execute_workflow(Ask.run, args=args, **PARENT) == 5
    assert len(Shelf.kept) == 1
    assert (await (await site.start(codec=CODEC)).get("child").result()).content == "Hello"
    assert b"Hello" not in await site.recorded()


@pytest.mark.parametrize(
    ("size", "options", "kind", "message"),
    [
        (1, {}, "ProviderError", "no such model"),
        (0, {}, "ConfigurationError", "nothing to do"),
        (1, {"sesion": "s"}, "ConfigurationError", "no sesion="),
        (1, {"id": "parent"}, "RunConflictError", "belongs to another"),
        (1, {"id": "a/sub/b"}, "ConfigurationError", "A run's id"),
    ],
)
async def test_an_error_that_is_not_caught_fails_the_workflow(site, endpoint, support, size, options, kind, message):
    endpoint.script(Raw(400, {"error": {"message": "no such model"}}))
    async with await team_worker(site, support) as worker:
        with pytest.raises(WorkflowFailureError) as raised:
            await worker.client.execute_workflow(Ask.run, args=[size, options], **PARENT)
    assert (raised.value.cause.type, message in raised.value.cause.message) == (kind, True)


@pytest.mark.parametrize(
    ("how", "outcome"),
    [("cancel", "RunCancelledError"), ("wait", "RunCancelledError"), ("time out", "TimeoutError"), ("leave", "left")],
)
async def test_a_run_that_its_workflow_or_a_person_gives_up_is_cancelled(site, endpoint, support, how, outcome):
    run = (await site.start()).get("child")
    async with await team_worker(site, support) as worker:
        handle = await worker.client.start_workflow(Impatient.run, **PARENT)
        await endpoint.received()
        await asked(run)
        await handle.signal(Impatient.stop, how)
        if how == "wait":
            await run.cancel()
        assert await handle.result() == outcome
        with pytest.raises(RunCancelledError):
            await run.result()


async def test_cancelling_the_workflow_cancels_its_run(site, support):
    engine = await site.start()
    async with await team_worker(site, support) as worker:
        handle = await worker.client.start_workflow(Ask.run, args=[1, {}], **PARENT)
        [interrupt] = await until(lambda: listed(engine.pending()))
        await handle.cancel()
        with pytest.raises(WorkflowFailureError) as raised:
            await handle.result()
    assert isinstance(raised.value.cause, CancelledError)
    assert (await engine.get(interrupt.run_id).state()).status == "cancelled"


async def test_a_worker_that_stops_lets_a_running_call_finish(site, endpoint):
    began, stopped = asyncio.Event(), asyncio.Event()

    async def charge() -> str:
        began.set()
        await stopped.wait()
        return "charged"

    agent = Agent("support", model=endpoint.model(), tools=[charge])
    endpoint.script(calls("charge"), "Done.")
    engine = await site.start()
    worker = await team_worker(site, agent)
    running = asyncio.create_task(worker.run())
    run = await engine.start("support", "Charge")
    await began.wait()
    await worker.shutdown()
    assert not running.done()
    stopped.set()
    await running
    await site.start(agent)
    assert (await run.result()).tool_results[0].content == "charged"


async def test_mistakes_in_the_set_up_are_named(site, support, monkeypatch):
    monkeypatch.delenv("BIDE_STORE", raising=False)
    with pytest.raises(ConfigurationError, match="task queue of their own"):
        Worker(site.client, task_queue="bide", workflows=WORKFLOWS, plugins=[BidePlugin([support])])
    with pytest.raises(ConfigurationError, match="needs a store"):
        await Worker(site.client, task_queue="team", workflows=WORKFLOWS, plugins=[BidePlugin([support])]).run()
    with pytest.raises(ConfigurationError, match="already has a codec"):
        await team_worker(site, support, DataConverter(payload_codec=AESGCMCodec(b"x" * 32)), codec=CODEC)
    with pytest.raises(ConfigurationError, match=r"use engine\.start"):
        await run_agent("support", "Hello")
