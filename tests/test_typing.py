"""What a type checker makes of a user's program."""

import subprocess
import sys

from tests.site import ROOT

# With --strict an ignore that is not needed is an error, so each one asserts that the mistake is caught.
SAMPLE = """
from dataclasses import dataclass
from typing import Any, Literal, assert_type

from pydantic import BaseModel

from bide import Agent, Engine, ToolContext, tool

class Tree(BaseModel):
    children: list["Tree"]

@dataclass
class Point:
    x: int

@tool(approval=True)
async def refund(ctx: ToolContext, amount: float) -> str:
    assert_type(ctx.ask("Why?", answer_type=Point), Point)
    return "done"

class Shop:
    @tool
    def count(self, item: str) -> int:
        return 1

def stock(ctx: ToolContext[Shop]) -> None:
    assert_type(ctx.deps, Shop)

async def main(engine: Engine) -> None:
    assert_type((await engine.run(Agent("a", model="m", output=Tree), "Go")).output, Tree)
    assert_type((await engine.run(Agent("a", model="m", output=Point), "Go")).output, Point)
    assert_type((await engine.run(Agent("a", model="m", output=list[Point]), "Go")).output, list[Point])
    assert_type((await engine.run(Agent("a", model="m", output=Tree | Point), "Go")).output, Tree | Point)
    assert_type((await engine.run(Agent("a", model="m", output=Point | None), "Go")).output, Point | None)
    assert_type((await engine.run(Agent("a", model="m", output=Literal["y", "n"]), "Go")).output, Literal["y", "n"])
    plain = Agent("a", model="m", tools=[refund, Shop().count])
    assert_type((await engine.run(plain, "Go")).output, None)
    assert_type((await engine.run("a", "Go")).output, Any)
    run = await engine.start(Agent("a", model="m", output=Tree), "Go")
    assert_type((await run.result()).output.children, list[Tree])
    assert_type((await engine.get("id", output=list[Point]).result()).output, list[Point])
    assert_type(await refund(ToolContext(), 5), str)
    assert_type(Shop().count("tea"), int)

    await refund(ToolContext(), "five")  # type: ignore[arg-type]
    await engine.run(plain, "Go", if_busy="wait")  # type: ignore[call-overload]
    Agent("a", model="m", temperature=0)  # type: ignore[call-arg]
"""


def test_mypy_infers_outputs_and_catches_mistakes(tmp_path):
    (tmp_path / "sample.py").write_text(SAMPLE)
    # From the root and with its options, so that it shares the cache of the project's own type check.
    command = [sys.executable, "-m", "mypy", "--strict", tmp_path / "sample.py"]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert [line for line in checked.stdout.splitlines() if "sample.py" in line] == []
    assert "1 source file" in checked.stdout
