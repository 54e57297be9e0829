"""What each release stored, which every later one must still open. `python -m tests.releases` adds this one's set.

A set is a folder named after its version:

    histories.tar.xz   for each test that calls `site.replay()`: its workflow histories, and its store
    home.tar.xz        an embedded server's home, with parked runs, a failed one, a session and large values
"""

import sqlite3
from contextlib import closing

from bide import Agent, ToolContext, ToolInterrupt, tool
from bide.testing import ScriptedModel, calls

LARGE = "0123456789" * 10_000


@tool(approval=lambda ctx, arguments: ToolInterrupt("Refund?", timeout=40 * 365 * 86_400))
def refund(ctx: ToolContext, amount: float) -> str:
    quote = ctx.once("quote", lambda: 42)
    return f"refunded {amount} at {quote} to {ctx.ask('To whom?', answer_type=str)}"


def reply(request):
    """Does what the last user message names, then repeats the result."""
    role, text = request.transcript[-1]
    if role == "tool":
        return text[-100:]
    script = {"refund": calls("refund", amount=5), "delegate": calls("clerk", message="refund"), "read": calls("read")}
    return script.get(text, f"{len(request.messages)} messages")


def agents(model=reply):
    clerk = Agent("clerk", model=ScriptedModel(reply), tools=[refund])
    tools = {"refund": refund, "clerk": clerk, "read": lambda: LARGE}
    return [Agent("desk", model=ScriptedModel(model), tools=tools)]


def copy_database(source, target):
    """A consistent copy in one file, whatever is still in the write-ahead log."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(source)) as database:
        database.execute("VACUUM INTO ?", [str(target)])
