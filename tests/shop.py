"""Agents for workers that run as processes of their own. Each effect leaves a line in the site's notes."""

import asyncio
import os
import time
from pathlib import Path

from bide import Agent, ToolContext, tool
from tests.site import note

MODEL = "openai-chat:test"


@tool
def lookup(order: str) -> str:
    note(f"lookup {order}")
    return "paid"


@tool
async def refund(ctx: ToolContext, order: str) -> str:
    ctx.ask(f"Refund order {order}?")
    note(f"refund {order}")
    return "refunded"


@tool
async def charge() -> str:
    """Goes on until the file `go` exists."""
    note(f"charge {os.getpid()}")
    while not Path("go").exists():
        await asyncio.sleep(0.01)
    return "charged"


def slow_rule(ctx, arguments):
    """Holds a call just before its first line, until the file `go` exists."""
    note(f"checking {os.getpid()}")
    while not Path("go").exists():
        time.sleep(0.01)
    return False


tools = [
    lookup,
    refund,
    charge,
    tool(charge, name="fetch", idempotent=True),
    tool(charge, name="vet", approval=slow_rule),
]
support = Agent("support", model=MODEL, tools=tools)
middle = Agent("middle", model=MODEL, instructions="middle", tools=[lookup, support])
top = Agent("top", model=MODEL, instructions="top", tools=[lookup, middle])
front = Agent(
    "front", model=MODEL, tools=[tool(lambda: "", name=each, task_queue="back") for each in ("first", "second")]
)
