"""bide, through its public interface. The mode says what is inline: `tool`, `tool,model` or nothing."""

from benchmarks.script import INSTRUCTIONS, lookup
from bide import Agent, Engine, tool


async def serve(address, mode):
    agent = Agent(
        "racer",
        model="openai-chat:scripted",
        instructions=INSTRUCTIONS,
        tools=[tool(inline="tool" in mode)(lookup)],
        inline="model" in mode,
        max_iterations=None,
    )
    async with Engine([agent], address=address) as engine:
        await engine.serve()


async def connect(address, mode):
    engine = await Engine(address=address).__aenter__()

    async def run(prompt):
        return (await engine.run("racer", prompt)).content

    return run
