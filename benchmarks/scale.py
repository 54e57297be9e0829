"""Runs, sessions, inboxes and values at their largest, each against a tenth of that size or against bare Temporal."""

import asyncio
import time
from statistics import median

from benchmarks import doors
from benchmarks.entrants import bare
from benchmarks.figures import Figure, tenfold
from benchmarks.lane import in_parallel
from benchmarks.rig import Rig, cpu_ms, rss, timed
from benchmarks.script import Script, expect

PARKED = "BideStatus = 'interrupted'"


async def _growth(bench, label, each, sizes, work, runs):
    """Time, history and store for each step or turn."""
    took, history, store = {}, {}, {}
    for size in sizes:
        async with bench.rig.writing(runs(size)) as written:
            took[size] = await timed(work(size)) / size
        history[size], store[size] = written.history / size, written.store / size
    yield tenfold(f"{label}: time", f"ms/{each}", took)
    yield tenfold(f"{label}: history", f"B/{each}", history)
    yield tenfold(f"{label}: store", f"B/{each}", store)
    yield tenfold(f"{label}: history and store", f"B/{each}", {size: history[size] + store[size] for size in sizes})


def _one_run(bench, label, usual, size):
    sizes = bench.sizes(usual)
    return _growth(bench, label, "step", sizes, lambda steps: bench.run(Script(steps, size)), runs=lambda _: 1)


def small_steps(bench):
    return _one_run(bench, "A run of {} steps of 20 B", 1_000, 20)


def large_steps(bench):
    return _one_run(bench, "A run of {} steps of 4 KB", 100, 4_000)


def session(bench):
    return _growth(bench, "A session of {} turns", "turn", bench.sizes(100), bench.session, runs=lambda turns: turns)


async def parked(bench):
    usual, large = bench.sizes(1_000, tiny=3)
    label = f"{usual:,} parked runs"

    async def idle(worker, park):
        """Its memory for each run in KB, and its CPU in percent of a core."""
        await park(1)
        before = rss(worker)
        await park(usual - 1)
        await bench.settle(2)
        used = cpu_ms(worker)
        waited = await timed(bench.settle(8))
        return (rss(worker) - before) / usual / 1000, 100 * (cpu_ms(worker) - used) / waited

    async def count(listing):
        expect(len([each async for each in listing]), usual, "The runs listed")

    async def first_page(size):
        expect(len((await web.page())["items"]), min(size, 25), "The first page")

    async with Rig() as rig:
        worker, web = await rig.worker(), await doors.HTTP.open(rig)
        bare_memory, bare_cpu = await idle(
            await rig.bare_worker(), lambda runs: in_parallel(runs, 32, lambda: bare.park(rig.client))
        )
        memory, cpu = await idle(worker, lambda runs: bench.park(runs, engine=rig.engine))
        yield Figure(f"{label}: idle worker's memory", memory, "KB/run", "bare Temporal", bare_memory)
        yield Figure(f"{label}: idle worker's CPU", cpu, "% of a core", "bare Temporal", bare_cpu)
        await rig.listed(PARKED, usual)
        bare_listing = await timed(count(rig.client.list_workflows(PARKED)))
        yield Figure(f"{label}: list all", await timed(count(rig.engine.pending())), "ms", "bare listing", bare_listing)
        page, resident = {}, {}
        for size in (usual, large):
            await bench.park(size - usual, engine=rig.engine)
            await rig.listed(PARKED, size)
            await bench.settle(2)
            page[size] = await bench.median(lambda size: timed(first_page(size)), size)
            resident[size] = rss(worker) / 1e6
        yield tenfold("{} parked runs: first inbox page over HTTP", "ms", page)
        yield tenfold("{} parked runs: idle worker's memory", "MB", resident)


async def streaming(bench):
    script = Script(tokens=10 if bench.tiny else 200)

    async def delays():
        found = []
        async for event in bench.engine.stream("clerk", script.prompt()):
            if event.type == "text":
                found += [1000 * (time.time() - float(sent)) for sent in event.text.split()]
        expect(len(found), script.tokens, "The tokens read")
        return found

    async with bench.rig.writing(1) as plain:
        await bench.run(script)
    async with bench.rig.writing(1) as streamed:
        alone = await delays()
    yield Figure(f"History of {script.tokens} streamed tokens", streamed.events, "events", "unstreamed", plain.events)
    together = [delay for each in await asyncio.gather(*(delays() for _ in range(10))) for delay in each]
    yield tenfold("Median token to another process, {} runs at once", "ms", {1: median(alone), 10: median(together)})


async def values(bench):
    sizes = bench.sizes(2_000, tiny=40)
    for what, inputs in {
        "message": lambda size: (Script(), bench.text(size)),
        "tool result": lambda size: (Script(1, size),),
        "answer": lambda size: (Script(answer_size=size),),
    }.items():
        took = {size: await timed(bench.run(*inputs(size * 1000))) for size in sizes}
        yield tenfold(f"A run whose {what} is {{}} KB", "ms", took)


async def calls(bench):
    async def run(count):
        result = await bench.run(Script(size=250_000, then="verify", calls=count))
        expect([each.status for each in result.tool_results], ["ok"] * count, "The results")

    took = {count: await timed(run(count)) for count in bench.sizes(25)}
    yield tenfold("One reply with {} calls of 250 KB", "ms", took)


CASES = [small_steps, large_steps, session, parked, streaming, values, calls]
