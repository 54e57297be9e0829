"""Pruning the store against what a real Temporal server still holds."""

import threading
import uuid
from datetime import UTC, datetime
from unittest.mock import ANY

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import WorkflowExecutionStatus
from temporalio.api.workflowservice import v1 as service
from temporalio.client import Client, Schedule, ScheduleActionStartWorkflow, ScheduleSpec
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Replayer, Worker

from bide import Agent, ProviderError
from bide.codec import AESGCMCodec
from bide.core.errors import ConfigurationError, UnavailableError
from bide.plugin import BidePlugin
from bide.store import queries
from bide.store.prune import Pruned, prune
from bide.store.scope import scope_of
from bide.store.sql import SessionRow, Store
from bide.worker.embedded import embedded_server
from tests.endpoint import Raw, Says, calls
from tests.site import listed, until
from tests.team_workflows import WORKFLOWS, Ask

CODEC = AESGCMCodec(b"k" * 32)
LARGE = "y" * 50_000

sqlite_only = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


@pytest.fixture
def client(site):
    return site.client


@pytest.fixture(params=["sqlite", "postgresql"])
async def store(request, site):
    if request.param == "postgresql":
        site.store = request.getfixturevalue("postgres").database()
    store = Store(site.store)
    store.scope = await scope_of(site.client)
    yield store
    await store.close()


async def executions(client, id):
    return await listed(client.list_workflows(f"WorkflowId = '{id}'"))


async def forget(client, id, count=1, keep=0):
    """Do what retention does to the newest of a closed run's `count` executions, all but `keep`."""

    async def closed():
        found = [each for each in await executions(client, id) if each.close_time]
        return len(found) == count and found

    async def gone():
        return len(await executions(client, id)) == keep

    for each in (await until(closed))[: count - keep]:
        execution = WorkflowExecution(workflow_id=id, run_id=each.run_id)
        request = service.DeleteWorkflowExecutionRequest(namespace=client.namespace, workflow_execution=execution)
        await client.workflow_service.delete_workflow_execution(request)
    await until(gone)


async def start(client, id=None):
    return (await client.start_workflow("Parked", id=id or uuid.uuid4().hex, task_queue="nobody")).id


async def chain(store, *owners, parent=None):
    keys = []
    for owner in owners:
        keys += await store.put([b"page"], run_id=owner, parent=keys[-1] if keys else parent)
    return keys


async def left(store, keys):
    return set(await store.run(lambda sql: sql.get(keys, 0)))


async def age(store):
    await store.run(lambda sql: sql._connection.exec_driver_sql("UPDATE bide_values SET written_at = 0"), write=True)


async def test_only_what_nothing_needs_is_deleted_and_a_dry_run_says_the_same(store, client, monkeypatch):
    monkeypatch.setattr(queries, "LISTED", 3)
    live = await start(client)
    orphan = await start(client, f"{uuid.uuid4().hex}/sub/1")
    needed = [*await chain(store, "gone", "gone too", live), *await chain(store, "")]
    needed += await chain(store, f"{live}/sub/1") + await chain(store, orphan)
    for n in range(4):
        needed += await chain(store, f"turn 1 of {n}", "turn 2")
        await store.swap_session(str(n), SessionRow(needed[-1]))
    unused = await chain(store, *["forgotten"] * 250) + await chain(store, "fork", parent=needed[0])
    unused += await chain(store, "gone/sub/1") + await chain(store, "x" * 2_000) + await chain(store, f"{live}-2")
    await store.claim(["interrupt"], "gone")
    assert (await prune(store, client)).values == 0
    await age(store)

    expected = Pruned(values=254, bytes=254 * 4, kept_values=14, kept_bytes=14 * 4)
    assert await prune(store, client, dry_run=True) == expected
    assert await left(store, needed + unused) == {*needed, *unused}
    assert await prune(store, client) == expected
    assert await left(store, needed + unused) == set(needed)
    assert await store.claimant(["interrupt"]) == "gone"


async def test_another_clusters_values_and_their_ancestors_are_left_alone(store, client):
    ours = await chain(store, "gone")
    store.scope = "another cluster/default"
    theirs = await chain(store, "gone") + await chain(store, "gone", parent=ours[0])
    await age(store)
    assert await prune(store, client) == Pruned(0, 0, 1, 4)
    assert await left(store, ours + theirs) == {*ours, *theirs}


async def test_what_a_worker_takes_up_during_a_prune_survives_it(store, client, monkeypatch):
    rewritten, extended, adopted, unused = [await chain(store, name, name) for name in "abcd"]
    await age(store)
    list_schedules = client.list_schedules

    async def meanwhile(**options):
        await store.put([b"page"], run_id="a", parent=rewritten[0])
        await chain(store, "new", parent=extended[-1])
        await store.swap_session("chat", SessionRow(adopted[-1]))
        return await list_schedules(**options)

    monkeypatch.setattr(client, "list_schedules", meanwhile)
    assert (await prune(store, client)).values == 2
    assert await left(store, rewritten + extended + adopted + unused) == {*rewritten, *extended, *adopted}


@sqlite_only
async def test_a_workflow_that_outlives_its_agent_can_still_be_replayed(site, store, client, endpoint):
    def read():
        return "x" * 4_100_000  # Enough for the run to continue as new.

    endpoint.script(calls("read"), LARGE)
    plugin = BidePlugin(Agent("support", model=endpoint.model(), tools=[read]), store=site.store, codec=CODEC)
    async with Worker(client, task_queue="team", workflows=WORKFLOWS, plugins=[plugin]) as worker:
        args = [40_000, {"id": "child"}]
        await worker.client.execute_workflow(Ask.run, args=args, id="parent", task_queue="team")
    await forget(client, "child", count=2)
    pruned = await prune(store, client, spare=0)

    history = await client.get_workflow_handle("parent").fetch_history()
    await Replayer(workflows=WORKFLOWS, plugins=[BidePlugin(store=site.store, codec=CODEC)]).replay_workflow(history)
    assert pruned.kept_values == 2  # The agent's input and its result.
    await forget(client, "parent")
    assert (await prune(store, client, spare=0)).kept_values == 0


@sqlite_only
async def test_an_agent_that_outlives_its_workflow_keeps_its_result(site, store, client, endpoint):
    endpoint.script(LARGE)
    plugin = BidePlugin(Agent("support", model=endpoint.model()), store=site.store, codec=CODEC)
    async with Worker(client, task_queue="team", workflows=WORKFLOWS, plugins=[plugin]) as worker:
        await worker.client.execute_workflow(Ask.run, args=[1, {"id": "child"}], id="parent", task_queue="team")
    await forget(client, "parent")
    await until(lambda: executions(client, "child"))
    await prune(store, client, spare=0)

    assert (await (await site.start(codec=CODEC)).get("child").result()).content == LARGE


@sqlite_only
async def test_a_failed_run_keeps_its_values_when_its_retry_is_deleted_first(site, store, client, endpoint):
    endpoint.script(Raw(400, "no"))
    engine = await site.start(Agent("support", model=endpoint.model()), codec=CODEC)
    run = await engine.start("support", LARGE)
    with pytest.raises(ProviderError):
        await run.result()
    first = (await client.get_workflow_handle(run.id).describe()).run_id
    endpoint.script("Done.")
    await run.retry()
    await run.result()
    await forget(client, run.id, count=2, keep=1)

    assert [each.run_id for each in await executions(client, run.id)] == [first]
    assert (await prune(store, client, spare=0)).values == 0


@sqlite_only
async def test_a_terminated_turn_keeps_the_earlier_turns_of_a_deleted_session(site, store, client, endpoint):
    agent, gate = Agent("support", model=endpoint.model()), threading.Event()
    endpoint.script("Hello.", Says([gate, "Late."]), "Again.")
    async with site.engine(agent, codec=CODEC) as engine:
        await engine.run(agent, "One", id="one", session="s")
        await engine.start(agent, "Two", id="two", session="s")
        await until(lambda: len(endpoint.requests) == 2)
        await client.get_workflow_handle("two").terminate()
        gate.set()
        await engine.session("s").delete()
    await forget(client, "one")

    assert (await prune(store, client, spare=0)).values == 0
    await forget(client, "two")
    assert (await prune(store, client, spare=0)).kept_values == 0


@sqlite_only
async def test_a_schedule_and_its_runs_keep_its_input_and_the_result_of_the_run_before(site, store, client, endpoint):
    async def trigger(earlier):
        await schedule.trigger()
        return await until(lambda: newest(earlier))

    async def newest(earlier):
        request = service.DescribeScheduleRequest(namespace=client.namespace, schedule_id="nightly")
        return (await client.workflow_service.describe_schedule(request)).info.recent_actions[earlier:]

    async def is_seen_completed():
        [action] = await newest(0)
        return action.start_workflow_status == WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_COMPLETED

    async def is_listed():
        return bool(await listed(await client.list_schedules()))

    async def is_unlisted():
        return not await is_listed()

    endpoint.script(LARGE, LARGE)
    agent = Agent("support", model=endpoint.model())
    reader = await site.start(codec=CODEC)
    start = {"agent": "support", "message": LARGE}
    action = ScheduleActionStartWorkflow("AgentRun", start, id="nightly", task_queue="bide")
    schedule = await reader.client.create_schedule("nightly", Schedule(action, ScheduleSpec()))
    await until(is_listed)
    assert await prune(store, client, spare=0) == Pruned(0, 0, 1, ANY)

    async with site.engine(agent, codec=CODEC):
        first = (await trigger(0))[0].start_workflow_result.workflow_id
        await reader.get(first).result()
    await until(is_seen_completed)
    await forget(client, first)
    await prune(store, client, spare=0)

    await until(lambda: f"{datetime.now(UTC):%H:%M:%S}" not in first)  # A run's id has the second in it.
    second = (await trigger(1))[0].start_workflow_result.workflow_id
    await schedule.delete()
    await until(is_unlisted)
    await until(lambda: executions(client, second))
    await prune(store, client, spare=0)
    await site.start(agent, codec=CODEC)
    assert (await reader.get(second).result()).content == LARGE

    await forget(client, second)
    assert (await prune(store, client, spare=0)).kept_values == 0


async def test_nothing_is_deleted_when_temporal_cannot_say_what_it_holds(site, store, client, monkeypatch):
    keys = await chain(store, "gone")
    await age(store)
    with pytest.raises(UnavailableError, match=r"'typo'.*nothing was pruned"):
        await prune(store, await Client.connect(site.address, namespace="typo"))
    with pytest.raises(ConfigurationError, match="spare"):
        await prune(store, client, spare=-1)
    await start(client, "parked")
    await until(lambda: executions(client, "parked"))
    for call in ("get_workflow_execution_history", "list_workflow_executions", "describe_workflow_execution"):
        monkeypatch.setattr(client.workflow_service, call, refuse)
        with pytest.raises(UnavailableError, match="nothing was pruned"):
            await prune(store, client)
    assert await left(store, keys) == set(keys)


async def test_a_scope_survives_a_restart_and_differs_between_homes(tmp_path, monkeypatch):
    scopes = []
    for home in ("a", "a", "b"):
        async with embedded_server(tmp_path / home) as server:
            client = await Client.connect(server.address)
            scope = await scope_of(client)
            monkeypatch.setattr(client.workflow_service, "get_cluster_info", refuse)
            scopes.append({scope, await scope_of(client)})
    assert scopes[0] == scopes[1]
    assert len(scopes[0] | scopes[2]) == 4


async def refuse(*_, **__):
    raise RPCError("Request unauthorized.", RPCStatusCode.PERMISSION_DENIED, b"")
