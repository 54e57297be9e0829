"""A support agent that needs a person's approval for a large refund.

export ANTHROPIC_API_KEY=...
bide dev examples.refunds:support
bide run support "Refund order 7, 250 euros"    # in another terminal
"""

from typing import Annotated

from pydantic import Field

from bide import Agent, ToolContext, tool


@tool
async def refund(ctx: ToolContext, order: str, amount: Annotated[float, Field(gt=0)]) -> str:
    """Refund an order.

    Args:
        order: The order's number.
        amount: How much to pay back, in euros.
    """
    if amount > 100:
        ctx.ask(f"Refund {amount:.2f} euros on order {order}?")
    # This example only logs. Call your payment provider here, and give it the key.
    ctx.logger.info("Refunding %.2f euros on order %r with key %s", amount, order, ctx.idempotency_key)
    return f"Refunded {amount:.2f} euros on order {order}."


support = Agent(
    "support",
    model="anthropic:claude-sonnet-5-6",
    instructions="You help the customers of a shop. Refund an order when they ask, and tell them what happened.",
    tools=[refund],
)
