import asyncio

from pydantic import BaseModel

from bide import Agent, Engine, ToolContext


class Outcome(BaseModel):
    refunded: float


def find_order(order: str) -> dict[str, str]:
    return {"order": order, "paid": "250 euros"}


def refund(ctx: ToolContext, order: str, amount: float) -> str:
    ctx.ask(f"Refund {amount} on order {order}?", timeout=86_400)
    return f"Refunded {amount}"


async def main() -> None:
    desk = Agent("desk", model="anthropic:claude-sonnet-5-6", tools=[find_order, refund], output=Outcome)
    async with Engine.local(agents=[desk]) as engine:
        run = await engine.start(desk, "Refund orders 7, 8 and 9")
        while (result := await run.wait()).interrupts:
            async for ask in engine.pending(agent=desk):
                if (amount := ask.arguments["amount"]) > 250:
                    await engine.get(ask.run_id).reject(ask.id, "More than was paid", by="finance")
                else:  # Approve, with an edit if it is over 200.
                    await engine.get(ask.run_id).resume(ask.id, arguments={"amount": min(amount, 200)}, by="finance")
        print(result.output.refunded)


asyncio.run(main())
