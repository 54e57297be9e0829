"""A support desk behind FastAPI. Customers chat and see replies stream in; a manager approves large refunds.

    export ANTHROPIC_API_KEY=... MANAGER_PASSWORD=...
    uvicorn examples.support_desk:app
    curl -N localhost:8000/chat -H 'Authorization: Bearer demo-token' --json '{"text": "Refund order 7"}'

The manager's inbox is at http://localhost:8000/approvals/, with any user name and that password.
"""

import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Annotated, Any

from fastapi import Body, Depends, FastAPI, HTTPException, Request
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBasic, HTTPBearer
from pydantic import Field

from bide import Agent, Engine, ToolContext, ToolError
from bide.web import Access, create_app

# These three stand for your own accounts, orders and payment provider.
CUSTOMERS = {"demo-token": "customer-1"}
ORDERS: dict[str, dict[str, Any]] = {"7": {"customer": "customer-1", "item": "kettle", "paid": 250}}
REFUNDS: dict[str, float] = {}


def find_order(ctx: ToolContext, order: str) -> dict[str, Any]:
    """Look up one of this customer's orders."""
    if ORDERS.get(order, {}).get("customer") != ctx.user_id:
        raise ToolError(f"This customer has no order {order}.")
    return ORDERS[order]


def refund(ctx: ToolContext, order: str, amount: Annotated[float, Field(gt=0)]) -> str:
    """Pay back an amount in euros."""
    if amount > find_order(ctx, order)["paid"]:
        raise ToolError("That is more than was paid.")
    if amount > 100:
        ctx.ask(f"Refund {amount} euros on order {order}?", timeout=timedelta(days=3))
    REFUNDS[ctx.idempotency_key] = amount
    return f"Refunded {amount} euros."


support = Agent(
    "support",
    model="anthropic:claude-sonnet-5-6",
    instructions="You help the customers of a shop. Look an order up before you refund it.",
    tools=[find_order, refund],
)
engine = Engine.local(agents=[support])  # In production: Engine(agents=[support], address=..., store=...)


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with engine:
        yield


def customer(token: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> str:
    if token.credentials not in CUSTOMERS:
        raise HTTPException(401)
    return CUSTOMERS[token.credentials]


async def manager(request: Request) -> Access:
    login, password = await HTTPBasic()(request), os.environ.get("MANAGER_PASSWORD")
    if not (
        login and login.username and password and secrets.compare_digest(login.password.encode(), password.encode())
    ):
        raise HTTPException(401, headers={"WWW-Authenticate": "Basic"})
    return Access(login.username, all_runs=True, answer=True)


app = FastAPI(lifespan=lifespan)
app.mount("/approvals", create_app(engine, authorize=manager))


@app.post("/chat")
async def chat(
    user: Annotated[str, Depends(customer)], text: Annotated[str, Body(embed=True, min_length=1)]
) -> StreamingResponse:
    # If the customer leaves, the run goes on, and their next message waits its turn in the same conversation.
    run = await engine.start(support, text, user_id=user, session=user, if_busy="queue", stream=True)

    async def reply() -> AsyncIterator[str]:
        async for event in run.events():
            if event.type == "text":
                yield event.text
            elif event.type == "restart":
                yield "\n[Starting that reply again.]\n"
            elif event.type == "interrupt":
                yield "\n[Waiting for a manager.]\n"
            elif event.type == "end" and event.status != "completed":
                yield "\n[Sorry, that did not work.]\n"

    return StreamingResponse(reply(), media_type="text/plain")
