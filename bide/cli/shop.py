"""The demo's worker: a support agent whose refunds are lines in a ledger file that bide knows nothing of."""

from pathlib import Path

from bide import Agent, Engine, ToolContext, tool
from bide.testing import ScriptedModel, calls
from bide.testing.scripted import Line, Request

LEDGER = "ledger.txt"


@tool
def refund(ctx: ToolContext, order: str, amount: float) -> str:
    """Refund an order."""
    if amount > 100:
        ctx.ask(f"Refund {amount:g} euros on order {order}?")
    with Path(LEDGER).open("a", encoding="utf-8") as ledger:
        print(f"{amount:g} euros on order {order!r}", file=ledger)
    return f"Refunded {amount:g} euros on order {order}."


def _reply(request: Request) -> Line:
    """From the conversation alone, since the second worker knows nothing of the first one's calls."""
    result = next((each for each in reversed(request.messages) if each.role == "tool"), None)
    if result is None:
        return calls("refund", order="7", amount=250)
    return "Your refund is on its way." if result.status == "ok" else "I am sorry, I could not refund that."


def engine() -> Engine:
    return Engine.local(Agent("support", model=ScriptedModel(_reply), tools=[refund]))
