"""A team's own workflows, which Temporal's sandbox loads anew for each run."""

import asyncio
from typing import Any

from pydantic import BaseModel, field_validator
from temporalio import workflow

from bide import BideError
from bide.plugin import run_agent, start_agent


class Claim(BaseModel):
    cents: int

    @field_validator("cents")
    @classmethod
    def _add_fee(cls, cents: int) -> int:
        return cents + 1


@workflow.defn
class Assess:
    @workflow.run
    async def run(self, claim: Claim) -> int:
        assert workflow.unsafe.in_sandbox()
        result = await run_agent("assessor", f"{claim}", output=Claim, user_id="ada")
        return result.output.cents


@workflow.defn
class Ask:
    @workflow.run
    async def run(self, size: int, options: dict[str, Any]) -> int:
        return len((await run_agent("support", "x" * size, **options)).content)


@workflow.defn
class Impatient:
    def __init__(self):
        self.how = None

    @workflow.signal
    def stop(self, how: str):
        self.how = how

    @workflow.run
    async def run(self) -> str:
        run = await start_agent("support", "Refund", id="child")
        await workflow.wait_condition(lambda: self.how is not None)
        if self.how == "leave":
            return "left"
        if self.how == "cancel":
            run.cancel()
        try:
            return (await asyncio.wait_for(run.result(), 0.01 if self.how == "time out" else None)).content
        except (BideError, TimeoutError) as error:
            return type(error).__name__


WORKFLOWS = [Assess, Ask, Impatient]
