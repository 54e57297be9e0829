"""Pruning the store against what a real Temporal server still holds."""

import asyncio
import uuid

import pytest
from temporalio.client import Client, Schedule, ScheduleActionStartWorkflow, ScheduleSpec
from temporalio.service import RPCError, RPCStatusCode

from bide.core.errors import ConfigurationError, UnavailableError
from bide.store import queries
from bide.store.prune import Pruned, prune
from bide.store.scope import scope_of
from bide.store.sql import SessionRow, Store
from bide.worker.embedded import embedded_server
from tests.postgres import Postgres


@pytest.fixture(scope="module")
def own_postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    opened = embedded_server(tmp_path_factory.mktemp("home"))
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        yield runner.run(opened.__aenter__()).address
        runner.run(opened.__aexit__(None, None, None))


@pytest.fixture
async def client(address):
    return await Client.connect(address)


@pytest.fixture(params=["sqlite", "postgresql"])
async def store(request, tmp_path, client):
    on_sqlite = request.param == "sqlite"
    store = Store(f"sqlite:///{tmp_path}/store.db" if on_sqlite else request.getfixturevalue("own_postgres").database())
    store.scope = await scope_of(client)
    yield store
    await store.close()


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
    needed += await chain(store, f"{live}/sub/1/sub/2") + await chain(store, orphan)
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


async def test_a_schedules_input_lives_as_long_as_the_schedule_or_a_run_of_it(store, client):
    async def until(condition, is_=True):
        while bool(await condition()) != is_:
            await asyncio.sleep(0.02)

    async def listed():
        return id in [each.id async for each in await client.list_schedules()]

    async def ran():
        return [run.id async for run in client.list_workflows(f"TemporalScheduledById = '{id}'")]

    async def pruned():
        return (await prune(store, client)).values

    id = uuid.uuid4().hex
    await chain(store, f"nightly-{id}")
    await chain(store, "the action of a deleted schedule")
    await age(store)
    action = ScheduleActionStartWorkflow("Parked", id=f"nightly-{id}", task_queue="nobody")
    schedule = await client.create_schedule(id, Schedule(action, ScheduleSpec()))
    await until(listed)
    assert await pruned() == 1

    await schedule.trigger()
    await until(ran)
    await schedule.delete()
    await until(listed, is_=False)
    assert await pruned() == 0


async def test_nothing_is_deleted_when_temporal_cannot_say_what_it_holds(store, client, address, monkeypatch):
    keys = await chain(store, "gone")
    await age(store)
    with pytest.raises(UnavailableError, match=r"'typo'.*nothing was pruned"):
        await prune(store, await Client.connect(address, namespace="typo"))
    with pytest.raises(ConfigurationError, match="spare"):
        await prune(store, client, spare=-1)
    monkeypatch.setattr(client.workflow_service, "describe_workflow_execution", refuse)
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
