"""One process of an entrant: `python -m benchmarks.lane MODULE MODE worker|client`.

The client plays each workload that it reads on standard input, and prints the seconds that it took.
"""

import asyncio
import importlib
import json
import os
import sys
import time

from benchmarks.script import Script, expect


async def in_parallel(count, at_once, work):
    slots = asyncio.Semaphore(at_once)

    async def one():
        async with slots:
            return await work()

    return await asyncio.gather(*(one() for _ in range(count)))


async def play(run, runs, at_once, steps, size):
    script, began = Script(steps, size), time.perf_counter()
    answers = await in_parallel(runs, at_once, lambda: run(script.prompt()))
    expect(set(answers), {script.answer}, "The answers")
    return time.perf_counter() - began


async def main(module, mode, role):
    entrant, address = importlib.import_module(f"benchmarks.entrants.{module}"), os.environ["TEMPORAL_ADDRESS"]
    if role == "worker":
        await entrant.serve(address, mode)
        return
    run = await entrant.connect(address, mode)
    while line := await asyncio.to_thread(sys.stdin.readline):
        print(await play(run, *json.loads(line)), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
