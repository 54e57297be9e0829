"""Pydantic AI, on its own Temporal integration with the default settings."""

import uuid

from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    # Left to the first run, this import can take long enough to trip Temporal's deadlock check.
    import pydantic_ai.models.openai  # noqa: F401
    from pydantic_ai import Agent, UsageLimits
    from pydantic_ai.durable_exec import temporal

    from benchmarks.script import INSTRUCTIONS, lookup

QUEUE = "pydantic-ai"
AGENT = Agent(
    "openai-chat:scripted",
    name="racer",
    instructions=INSTRUCTIONS,
    tools=[lookup],
    capabilities=[temporal.TemporalDurability()],
)


@workflow.defn
class Lookups(temporal.PydanticAIWorkflow):
    __pydantic_ai_agents__ = (AGENT,)

    @workflow.run
    async def run(self, prompt: str) -> str:
        result = await AGENT.run(prompt, usage_limits=UsageLimits(request_limit=None))
        return result.output


def client_of(address):
    return Client.connect(address, plugins=[temporal.PydanticAIPlugin()])


async def serve(address, mode):
    await Worker(await client_of(address), task_queue=QUEUE, workflows=[Lookups]).run()


async def connect(address, mode):
    client = await client_of(address)
    return lambda prompt: client.execute_workflow(Lookups.run, prompt, id=uuid.uuid4().hex, task_queue=QUEUE)
