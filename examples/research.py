"""A lead agent splits a question among researchers, who work side by side with the tools of an MCP server.

    pip install mcp-server-time
    python examples/research.py "When do working hours overlap in Lisbon, Nairobi and Tokyo?"

Any MCP server will do in its place. Kill this script midway and run it again: it goes on where it was.
"""

import asyncio
import hashlib
import sys

from pydantic import BaseModel

from bide import Agent, Engine
from bide.mcp import MCPServer


class Brief(BaseModel):
    answer: str
    findings: list[str]


researcher = Agent(
    "researcher",
    model="anthropic:claude-haiku-5-5",
    description="Looks into one narrow question, and reports the facts.",
    instructions="Answer from your tools, not from memory.",
    tools=[MCPServer(sys.executable, ["-m", "mcp_server_time"], idempotent=True)],
)
lead = Agent(
    "lead",
    model="anthropic:claude-sonnet-5-6",
    instructions="Split the question, give each part to a researcher, all at once, and combine what they find.",
    tools=[researcher],
    output=Brief,
    token_budget=500_000,
)


async def main(question: str) -> None:
    async with Engine.local(agents=[lead]) as engine:
        # The same question gives the same id, and so the same run.
        run = await engine.start(lead, question, id=f"research-{hashlib.sha256(question.encode()).hexdigest()[:16]}")
        async for event in run.events():
            if event.type == "tool_call":
                print(f"{event.agent} calls {event.name} with {event.arguments}", file=sys.stderr)
        result = await run.result()
        print(result.output.model_dump_json(indent=2))
        print(f"{result.metadata.usage.total_tokens} tokens", file=sys.stderr)


if __name__ == "__main__":
    asyncio.run(main(" ".join(sys.argv[1:]) or sys.exit(__doc__)))
