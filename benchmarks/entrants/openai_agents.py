"""The OpenAI Agents SDK, on Temporal's plugin for it with the default settings."""

import uuid
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    import agents
    from temporalio.openai_agents import OpenAIAgentsPlugin
    from temporalio.openai_agents.workflow import activity_as_tool

    from benchmarks.script import INSTRUCTIONS, lookup

QUEUE = "openai-agents"
lookup_activity = activity.defn(lookup) if not workflow.unsafe.in_sandbox() else lookup


@workflow.defn
class Lookups:
    @workflow.run
    async def run(self, prompt: str) -> str:
        tools = [activity_as_tool(lookup_activity, start_to_close_timeout=timedelta(minutes=1))]
        agent = agents.Agent("racer", instructions=INSTRUCTIONS, model="scripted", tools=tools)
        config = agents.RunConfig(tracing_disabled=True)
        return (await agents.Runner.run(agent, prompt, max_turns=10**6, run_config=config)).final_output


def client_of(address):
    chat_completions = agents.OpenAIProvider(use_responses=False)
    return Client.connect(address, plugins=[OpenAIAgentsPlugin(model_provider=chat_completions)])


async def serve(address, mode):
    await Worker(await client_of(address), task_queue=QUEUE, workflows=[Lookups], activities=[lookup_activity]).run()


async def connect(address, mode):
    client = await client_of(address)
    return lambda prompt: client.execute_workflow(Lookups.run, prompt, id=uuid.uuid4().hex, task_queue=QUEUE)
