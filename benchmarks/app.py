"""The application that `scale` and `width` measure: `python -m benchmarks.app worker QUEUE`, or `web PORT`."""

import asyncio
import sys
import time
from pathlib import Path

from benchmarks.script import INSTRUCTIONS, Script, lookup
from bide import Agent, Engine, ToolContext, tool
from bide.client.settings import EMBEDDED_TIMING


@tool(approval=True)
async def pay(message: str) -> float:
    """Say when the call began."""
    return time.time()


async def verify(message: str) -> int:
    """Say how long a message is, if it arrived whole."""
    Script.read(message)
    return len(message)


async def hang(ctx: ToolContext, message: str) -> None:
    """Leave a file named after the run, and never return."""
    Path(ctx.run_id).touch()
    await asyncio.Event().wait()


def agent(name, *tools, **options):
    return Agent(name, model="openai-chat:scripted", instructions=INSTRUCTIONS, tools=tools, **options)


AGENTS = [
    agent("clerk", lookup, pay, verify, hang, agent("helper", lookup), max_iterations=None),
    # For filling an inbox quickly. Once parked, its runs are like any others.
    agent("payer", pay, inline=True),
]


async def worker(queue):
    await AGENTS[0].models[0].generate([{"role": "user", "content": Script().prompt()}])  # Loads the SDK.
    async with Engine(AGENTS, task_queue=queue, **EMBEDDED_TIMING) as engine:
        print("ready", flush=True)
        await engine.serve()


async def web(port):
    import uvicorn

    from bide.web import Access, create_app

    async with Engine() as engine:
        app = create_app(engine, authorize=lambda _: Access.admin("benchmark"))
        await uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=int(port), log_level="warning")).serve()


if __name__ == "__main__":
    asyncio.run({"worker": worker, "web": web}[sys.argv[1]](sys.argv[2]))
