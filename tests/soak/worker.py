"""A worker process: the agents, their tools, and the ledger in which each tool writes what it did."""

import asyncio
import faulthandler
import json
import logging
import multiprocessing
import os
import secrets
import threading
import time
from pathlib import Path
from unittest.mock import patch

from bide import Agent, Engine, ToolContext, ToolError, ToolInterrupt, tool
from bide.providers import AnthropicMessages, OpenAIChat, OpenAIResponses
from tests.soak.sabotage import SABOTAGES

HEARTBEAT_TIMEOUT = 3
LEDGER = "ledger.jsonl"
BULK = "x" * 60_000


def short_executions():
    """Runs this small would never continue as new. Workers and the replay both need this."""
    return patch("bide.workflows.run._MAX_EVENTS", 30)


def effect(ctx, job, amount, answer=None):
    """One appending write, which a kill cannot tear. Returns a receipt that no other effect has."""
    receipt = secrets.token_hex(6)
    line = {"job": job, "amount": amount, "answer": answer, "receipt": receipt, "key": ctx.idempotency_key}
    with open(LEDGER, "ab", buffering=0) as ledger:
        ledger.write(json.dumps({**line, "run": ctx.run_id, "pid": os.getpid(), "at": time.time()}).encode() + b"\n")
    return f"receipt {receipt}"


async def charge(ctx: ToolContext, job: str, amount: int, seconds: float) -> str:
    receipt = effect(ctx, job, amount)
    await asyncio.sleep(seconds)
    return receipt


def post(ctx: ToolContext, job: str, amount: int, seconds: float) -> str:
    time.sleep(seconds)
    return effect(ctx, job, amount)


async def crash(ctx: ToolContext, job: str, amount: int, seconds: float) -> str:
    await charge(ctx, job, amount, seconds)
    raise ConnectionResetError("planned")


async def decline(job: str, amount: int, seconds: float) -> str:
    raise ToolError("Declined.")


async def export(ctx: ToolContext, job: str, amount: int, seconds: float) -> str:
    return f"{BULK} {await charge(ctx, job, amount, seconds)}"


@tool(idempotent=True)
async def fetch(ctx: ToolContext, job: str, amount: int, seconds: float) -> str:
    receipt, tried = await charge(ctx, job, amount, seconds), Path("tried", job)
    if amount % 3 == 0 and not tried.exists():
        tried.touch()
        raise ConnectionResetError("planned")
    return receipt


@tool(approval=lambda ctx, arguments: ToolInterrupt("Refund?", timeout=arguments.get("deadline")))
async def refund(ctx: ToolContext, job: str, amount: int, seconds: float, deadline: float | None = None) -> str:
    return await charge(ctx, job, amount, seconds)


async def quiz(ctx: ToolContext, job: str, amount: int, seconds: float, deadline: float | None = None) -> str:
    receipt = effect(ctx, job, amount, ctx.ask("How many?", answer_type=int, timeout=deadline))
    await asyncio.sleep(seconds)
    return receipt


def agents():
    tools = [charge, post, crash, decline, export, fetch, refund, quiz]
    tools += [tool(charge, name="wire", on_unknown="ask"), tool(charge, name="peek", inline=True)]

    def agent(name, provider, *below, **options):
        return Agent(name, model=provider("test", stall_timeout=3), tools=[*tools, *below], **options)

    helper = agent("helper", OpenAIChat, agent("intern", AnthropicMessages))
    return [
        agent("chat", OpenAIChat, helper),
        agent("responses", OpenAIResponses, helper),
        agent("messages", AnthropicMessages, helper),
        agent("batch", OpenAIChat, helper, inline=True),
    ]


def main(folder, name, environment, sabotages, ready):
    os.chdir(folder)
    os.environ.update(environment)
    with open(f"{name}.log", "ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    faulthandler.enable()
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(process)d %(name)s %(message)s")
    threading.Thread(target=_end_with_the_soak, daemon=True).start()
    for change in (short_executions(), *(SABOTAGES[each]() for each in sabotages)):
        change.start()
    asyncio.run(_serve(ready))


def _end_with_the_soak():
    multiprocessing.parent_process().join()
    os._exit(1)


async def _serve(ready):
    async with Engine(agents(), heartbeat_timeout=HEARTBEAT_TIMEOUT, stream_interval=0.1, drain=1.5) as engine:
        serving = asyncio.create_task(engine.serve())
        await asyncio.sleep(0)  # From here on, SIGTERM drains.
        ready.send(True)
        await serving
