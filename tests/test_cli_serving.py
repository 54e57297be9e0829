"""`bide worker` and `bide dev`, on the modules that users write."""

import re
import signal
import socket
import urllib.request

import pytest

from bide.worker.devserver import DevServer
from tests import test_cli
from tests.endpoint import calls
from tests.site import until
from tests.test_cli import bare_env

bide = test_cli.bide

APP = '''
import asyncio, pathlib
from temporalio.api.common.v1 import Payload
from temporalio.converter import PayloadCodec
from bide import Agent, Engine, ToolContext, tool
from bide.testing import ScriptedModel, calls

class Reversing(PayloadCodec):
    async def encode(self, payloads):
        return [Payload(metadata={"encoding": b"reversed"}, data=p.SerializeToString()[::-1]) for p in payloads]

    async def decode(self, payloads):
        return [Payload.FromString(p.data[::-1]) if p.metadata["encoding"] == b"reversed" else p for p in payloads]

@tool
async def work(ctx: ToolContext, task: str) -> str:
    """Do a task."""
    if task == "fail":
        raise ValueError("the \\x1b[2J disk is full")
    pathlib.Path("begun").touch()
    while task == "wait" and not pathlib.Path("go").exists():
        await asyncio.sleep(0.01)
    return f"{task} with {ctx.deps}"

def reply(request):
    role, text = request.transcript[-1]
    return text if role == "tool" else calls("work", task=text)

clerk = Agent("clerk", model=ScriptedModel(reply), tools=[work])
team, number = [clerk], 7

async def production():
    return Engine(team, address="no server", store="no store", deps="tools", codec=Reversing())
'''


@pytest.fixture(autouse=True)
def app(site):
    (site.folder / "app.py").write_text(APP)


async def test_worker_logs_a_failure_and_lets_a_call_finish_on_sigterm(site, bide):
    worker = bide("worker", "app:team", "--task-queue", "desk", "--codec", "app:Reversing")
    await worker.shows("Serving clerk on task queue 'desk'")
    env = {**site.env, "BIDE_CODEC": "app.py:Reversing"}

    assert "ValueError" in (await bide("run", "clerk", "fail", "--task-queue", "desk", env=env)).out
    assert r"ValueError: the \x1b[2J disk is full" in worker.err and "app.py" in worker.err
    assert b"fail" not in (await site.histories())[0].events[0].SerializeToString()

    run_id = (await bide("run", "clerk", "wait", "--task-queue", "desk", "--detach", env=env)).out.strip()
    await until((site.folder / "begun").exists)
    worker.process.send_signal(signal.SIGTERM)
    (site.folder / "go").touch()
    assert (await worker).code == 0
    assert "result     work: wait with None" in (await bide("show", run_id, env=env)).out


async def test_dev_serves_a_production_engine_locally_and_commands_find_its_home(site, bide):
    dev = bide("dev", f"{site.folder / 'app.py'}:production")
    await dev.shows("Ready.")
    for link in re.findall(r"(?:Temporal UI|Inbox) +(http\S+)", dev.out):
        with urllib.request.urlopen(link) as page:
            assert b"<!doctype html>" in page.read().lower()
    assert dev.out.count("http://") == 2
    assert (await bide("run", "clerk", "dig", "--codec", "app:Reversing", env=bare_env())).out == "dig with tools\n"
    dev.process.send_signal(signal.SIGINT)
    assert ((await dev).code, dev.err) == (0, "")

    (listed,) = (await bide("runs", "--json", env=bare_env())).json
    assert (listed["agent"], listed["status"]) == ("clerk", "completed")
    assert DevServer.find(site.folder / ".bide/embedded/temporal.db") is None


async def test_example_refunds_once_a_person_approves(site, bide, endpoint):
    endpoint.script(calls("refund", order="7", amount=250), "Refunded.")
    worker = bide("worker", "examples.refunds:support")
    await worker.shows("Serving support")
    engine = await site.start()
    (asked,) = (await engine.run("support", "Refund order 7, 250 euros")).interrupts
    assert "Refunding" not in worker.err
    await engine.get(asked.run_id).resume(asked.id)

    assert (await engine.get(asked.run_id).result()).content == "Refunded."
    await worker.shows("Refunding 250.00 euros on order '7'")


async def test_what_cannot_be_served_is_named_with_its_remedy(site, bide):
    (site.folder / "shop").mkdir()
    (site.folder / "shop/__init__.py").touch()
    (site.folder / "shop/db.py").write_text("import absent_driver\n")
    (site.folder / "shop/agents.py").write_text("from . import db\n")
    (site.folder / "script.py").write_text(
        "import asyncio, bide\n"
        "wipe = bide.tool(lambda: open('wiped', 'w'), name='wipe')\n"
        "def start(): asyncio.run(asyncio.sleep(0))\n"
    )
    with socket.create_server(("127.0.0.1", 0)) as taken:
        broken = bide("worker", "shop/agents.py:support")
        cases = [
            (broken, "line 1, in <module>\n      import absent_driver\n  ModuleNotFoundError"),
            (bide("worker", "App.clerk"), "Did you mean app:ATTR?"),
            (bide("worker", "script:wipe"), "script:wipe is of type Tool"),
            (bide("worker", "script:start"), "Put asyncio.run(...) under"),
            (bide("worker", "app.py"), "Write app.py:clerk."),
            (bide("worker", "app:number"), "app:number is of type int"),
            (bide("worker", "app:production", "--task-queue", "q"), "Give it task_queue="),
            (bide("worker", "app:clerk", env=bare_env()), "TEMPORAL_ADDRESS"),
            (bide("worker", "app:clerk", env={**site.env, "BIDE_STORE": ""}), "set BIDE_STORE"),
            (bide("dev", "app:clerk", "--port", str(taken.getsockname()[1])), "is in use"),
        ]
        for command, message in cases:
            assert (await command).code == 2
            assert message in command.err
    assert re.findall(r'File ".*/(.*)"', broken.err) == ["agents.py", "db.py"]
    assert not (site.folder / "wiped").exists()
