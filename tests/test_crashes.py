"""Workers and servers that are killed, frozen and drained for real."""

import asyncio
from contextlib import AsyncExitStack

import psutil
import pytest
from temporalio.converter import PayloadCodec

from bide import Agent, RunCancelledError, ToolContext, tool
from bide.worker.embedded import embedded_server
from tests.endpoint import Call, Says, calls
from tests.postgres import Postgres
from tests.site import Site, listed, until

FAST = {"heartbeat_timeout": 2}


class OwnServer:
    """A server that a test may kill and start again, on the same data and port."""

    def __init__(self, home, stack):
        self.home, self._stack = home, stack

    async def start(self):
        self.server = await self._stack.enter_async_context(embedded_server(self.home))

    async def kill(self):
        process = psutil.Process(self.server.pid)
        process.kill()
        await until(lambda: not process.is_running() or process.status() == psutil.STATUS_ZOMBIE)


@pytest.fixture
async def own(tmp_path, endpoint):
    async with AsyncExitStack() as stack:
        server = OwnServer(tmp_path / "home", stack)
        await server.start()
        yield server, await stack.enter_async_context(Site(server.server.address, "default", tmp_path, endpoint.env))


def pids(site, word):
    return [int(line.split()[1]) for line in site.notes if line.startswith(word)]


async def test_a_parked_run_outlives_its_worker_and_its_server(own, endpoint):
    server, site = own
    endpoint.script(calls("lookup", order="7"), calls("refund", order="7"), "Refunded.")
    worker = await site.spawn("tests.shop:support")
    async with site.engine() as engine:
        assert (await engine.run("support", "Refund order 7")).status == "interrupted"

    worker.kill()
    await server.kill()
    await server.start()

    engine = await site.start()
    [interrupt] = await until(lambda: listed(engine.pending()))
    run = engine.get(interrupt.run_id)
    await run.resume(interrupt.id, by="finance")
    assert (await run.state()).model_dump() == {"status": "running", "interrupts": []}
    assert await listed(engine.pending()) == []

    await site.spawn("tests.shop:support")
    assert (await run.result()).content == "Refunded."
    assert site.notes == ["lookup 7", "refund 7"]
    assert len(endpoint.requests) == 3


async def test_a_finished_call_and_a_waiting_caller_ride_out_a_server_restart(own, endpoint):
    server, site = own
    endpoint.script(calls("charge"), "Done.")
    await site.spawn("tests.shop:support", heartbeat_timeout=60)
    waiting = asyncio.create_task((await site.start()).run("support", "Charge"))
    await until(lambda: site.notes)

    await server.kill()
    (site.folder / "go").touch()
    await asyncio.sleep(12)  # The outage itself: longer than the SDK goes on resending a result.
    await server.start()

    assert [each.content for each in (await waiting).tool_results] == ["charged"]
    assert len(site.notes) == 1


@pytest.mark.parametrize(("name", "status", "entries"), [("charge", "unknown", 1), ("fetch", "ok", 2)])
async def test_a_tool_killed_mid_call_runs_again_only_if_idempotent(site, endpoint, name, status, entries):
    endpoint.script(calls(name), "Done.")
    workers = await asyncio.gather(*(site.spawn("tests.shop:support", **FAST) for _ in range(2)))
    run = await (await site.start()).start("support", "Charge")
    [pid] = await until(lambda: pids(site, "charge"))
    next(each for each in workers if each.pid == pid).kill()
    (site.folder / "go").touch()

    [result] = (await run.result()).tool_results
    assert (result.status, len(site.notes)) == (status, entries)
    assert ("outcome is unknown" in endpoint.requests[-1].results[0]) == (status == "unknown")
    await site.replay()


async def test_a_model_call_whose_worker_died_is_made_again(site, endpoint):
    endpoint.script(calls("lookup", order="7"), Says("Half", then="stall"), "Whole.")
    worker = await site.spawn("tests.shop:support", **FAST)
    run = await (await site.start()).start("support", "Hi")
    await endpoint.received(2)
    await site.spawn("tests.shop:support", **FAST)
    worker.kill()
    assert (await run.result()).content == "Whole."
    assert endpoint.requests[2].body == endpoint.requests[1].body


async def test_a_query_that_overtakes_a_dead_workers_task_leaves_a_history_that_replays(site, endpoint):
    """The query and the task each wait a second for the dead worker. One call's question is recorded in between."""
    endpoint.script(Says(calls=[Call("first"), Call("second")]), "Done.")
    worker = await site.spawn("tests.shop:front", heartbeat_timeout=30)
    gates, entered = {"first": asyncio.Event(), "second": asyncio.Event()}, []

    def asking(name):
        async def ask(ctx: ToolContext) -> None:
            entered.append(name)
            await gates[name].wait()
            ctx.ask("Go on?")

        return tool(ask, name=name)

    front = Agent("front", model=endpoint.model(), tools=[asking(name) for name in gates])
    engine = await site.start(front, task_queue="back")
    run = await (await site.start()).start("front", "Go")
    await until(lambda: len(entered) == 2)
    worker.kill()
    await site.start(front)

    query = asyncio.create_task(site.client.get_workflow_handle(run.id).query("__temporal_workflow_metadata"))
    await asyncio.sleep(0.5)  # Half of the query's wait.
    gates["first"].set()
    await query
    gates["second"].set()

    assert len((await engine.get(run.id).wait()).interrupts) == 2
    await site.replay()


async def test_a_model_call_that_wakes_after_its_run_has_moved_on_sends_nothing(site, endpoint, caplog):
    class Freezing(PayloadCodec):
        """Holds the first model call before it has sent a heartbeat."""

        frozen, thawed = False, False

        async def encode(self, payloads):
            return list(payloads)

        async def decode(self, payloads):
            if not self.frozen and any(b'"at":{"count":1,' in each.data for each in payloads):
                self.frozen = True
                await until(lambda: self.thawed)
            return list(payloads)

    endpoint.script(calls("refund"), "A reply to a conversation with an open call.")
    agent = Agent("support", model=endpoint.model(), tools={"refund": tool(approval=True)(lambda: "refunded")})
    engine = await site.start(agent, codec=(codec := Freezing()), heartbeat_timeout=1)
    assert (await engine.run(agent, "Refund", session="s")).status == "interrupted"

    assert codec.frozen
    codec.thawed = True
    await until(lambda: "did not take the outcome of call_model" in caplog.text)
    assert len(endpoint.requests) == 1


async def test_a_call_that_a_frozen_worker_never_began_runs_once_elsewhere(site, endpoint):
    endpoint.script(calls("vet"), "Done.")
    frozen = await site.spawn("tests.shop:support", **FAST)
    run = await (await site.start()).start("support", "Charge")
    await until(lambda: site.notes)
    frozen.suspend()
    (site.folder / "go").touch()
    other = await site.spawn("tests.shop:support", **FAST)
    assert [each.status for each in (await run.result()).tool_results] == ["ok"]

    frozen.resume()
    frozen.terminate()
    await asyncio.to_thread(frozen.wait)
    assert pids(site, "charge") == [other.pid]


@pytest.mark.parametrize(("drain", "status"), [(None, "ok"), (0.2, "unknown")])
async def test_sigterm_lets_a_running_call_finish_up_to_drain(site, endpoint, drain, status):
    endpoint.script(calls("charge"), "Done.")
    worker = await site.spawn("tests.shop:support", drain=drain)
    engine = await site.start()
    run = await engine.start("support", "Charge")
    await until(lambda: site.notes)

    worker.terminate()
    if drain is None:
        with pytest.raises(psutil.TimeoutExpired):
            await asyncio.to_thread(worker.wait, 1)
        (site.folder / "go").touch()
    assert await asyncio.to_thread(worker.wait) == 0
    assert len(endpoint.requests) == 1

    await site.spawn("tests.shop:support")
    assert [each.status for each in (await run.result()).tool_results] == [status]
    assert len(site.notes) == 1


async def test_a_started_call_whose_worker_died_is_unknown_when_the_run_is_cancelled(site, endpoint):
    endpoint.script(calls("charge"))
    worker = await site.spawn("tests.shop:support", **FAST)
    run = await (await site.start()).start("support", "Charge")
    await until(lambda: site.notes)
    worker.kill()
    await site.start(Agent("support", model=endpoint.model()))
    await run.cancel()
    with pytest.raises(RunCancelledError) as raised:
        await run.result()
    assert raised.value.messages[-1].status == "unknown"


async def test_an_approval_three_levels_down_survives_a_kill(site, endpoint):
    def script(request):
        level = request.instructions or "inner"
        below = {"top": Call("middle", {"message": "On"}), "middle": Call("support", {"message": "On"})}
        steps = [Call("lookup", {"order": level}), below.get(level, Call("refund", {"order": "7"}))]
        done = len(request.results)
        return Says(calls=[steps[done]]) if done < 2 else f"{level}: {request.results[-1]}"

    endpoint.script(script)
    worker = await site.spawn("tests.shop:top")
    engine = await site.start()
    paused = await engine.run("top", "Refund order 7")
    worker.kill()

    [interrupt] = await until(lambda: listed(engine.pending()))
    assert (interrupt.run_id, interrupt.agent) == (paused.run_id, "support")
    await engine.get(paused.run_id).resume(interrupt.id)
    await site.spawn("tests.shop:top")

    result = await engine.get(paused.run_id).result()
    assert result.content == "top: middle: inner: refunded"
    assert site.notes == ["lookup top", "lookup middle", "lookup inner", "refund 7"]
    assert (len(endpoint.requests), result.metadata.usage.total_tokens) == (9, 9 * 15)
    await site.replay()


async def test_runs_wait_while_the_store_is_down_and_nothing_repeats(
    bide_server, bide_namespace, endpoint, tmp_path, caplog
):
    entries, outage = [], asyncio.Event()

    async def export() -> str:
        entries.append(1)
        await outage.wait()
        return "x" * 100_000

    endpoint.script(calls("export"), "Done.")
    agent = Agent("clerk", model=endpoint.model(), tools=[export])
    with Postgres() as database:
        async with Site(bide_server.address, bide_namespace, tmp_path, store=database.database()) as site:
            engine = await site.start(agent, heartbeat_timeout=2)
            run = await engine.start(agent, "Export", session="s")
            await until(lambda: entries)
            await asyncio.to_thread(database.kill)
            outage.set()
            await until(lambda: caplog.text.count("Trying again") >= 6)  # By now, past the heartbeat timeout.
            await asyncio.to_thread(database.start)

            assert [len(each.content) for each in (await run.result()).tool_results] == [100_000]
            assert (len(entries), len(await engine.session("s").prompts())) == (1, 1)
