"""One deployment under test: a namespace and a store, with engines in this process and workers in others.

    engine = await site.start(agent)              open until the test ends; with no agent, a client
    async with site.engine(agent) as engine: ...  open for a while, as one release of a worker
    worker = await site.spawn("tests.shop:support")   a real process: worker.kill(), .terminate(), .suspend()
    await site.replay()                           every history so far must replay

Agents for other processes name their model "openai-chat:test", which reaches the test's `endpoint`. Their tools write
lines with `note(...)`, which the test reads as `site.notes`.
"""

import asyncio
import importlib
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import psutil
from temporalio.client import Client
from temporalio.worker import Replayer

from bide import Engine
from bide.client.settings import EMBEDDED_TIMING
from bide.worker.thread import WORKFLOWS
from tests.releases import copy_database

ROOT = Path(__file__).parent.parent


def note(line):
    with open(os.environ["TEST_NOTES"], "a") as notes:
        notes.write(f"{line}\n")


async def until(condition, timeout=60):
    """Wait for a function, sync or async, to give something true, and return that."""
    async with asyncio.timeout(timeout):
        while True:
            value = condition()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await asyncio.sleep(0.01)


async def listed(iterator):
    return [each async for each in iterator]


async def asked(run, count=1):
    """The run's interrupts, once it has this many, whether or not other calls are still running."""

    async def enough():
        interrupts = (await run.state()).interrupts
        return len(interrupts) >= count and interrupts

    return await until(enough)


class Site:
    def __init__(self, address, namespace, folder, env=(), store=None):
        self.address, self.namespace, self.folder = address, namespace, folder
        self.store = store or f"sqlite:///{folder / 'store.db'}"
        self._env = dict(env)
        self._stack = AsyncExitStack()

    async def __aenter__(self):
        self.client = await Client.connect(self.address, namespace=self.namespace)
        """A plain Temporal client, which knows nothing of bide."""
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    @property
    def env(self):
        """For a process that is to work on this site."""
        return {
            **os.environ,
            **self._env,
            "TEMPORAL_ADDRESS": self.address,
            "TEMPORAL_NAMESPACE": self.namespace,
            "BIDE_STORE": self.store,
            "TEST_NOTES": str(self.folder / "notes"),
            "PYTHONPATH": str(ROOT),
        }

    @property
    def notes(self):
        path = self.folder / "notes"
        return path.read_text().splitlines() if path.exists() else []

    def engine(self, *agents, **options):
        return _Opening(self, agents, {**EMBEDDED_TIMING, "store": self.store, "drain": 0, **options})

    async def start(self, *agents, **options):
        return await self._stack.enter_async_context(self.engine(*agents, **options))

    async def spawn(self, target, **options):
        command = [sys.executable, "-m", "tests.site", target, json.dumps({**EMBEDDED_TIMING, **options})]
        process = psutil.Popen(command, env=self.env, cwd=self.folder, stdout=subprocess.PIPE, text=True)
        self._stack.callback(_end, process)
        assert await asyncio.to_thread(process.stdout.readline) == "ready\n"
        return process

    async def histories(self, run_id=None):
        """Of each execution, of one run or of all. Listing lags, so this is for runs that have parked or ended."""
        query = f"WorkflowId = '{run_id}'" if run_id else ""
        found = await until(lambda: listed(self.client.list_workflows(query)))
        handles = [self.client.get_workflow_handle(each.id, run_id=each.run_id) for each in found]
        return [await handle.fetch_history() for handle in handles]

    async def recorded(self):
        """Every byte in the histories and in a SQLite store."""
        events = [event.SerializeToString() for history in await self.histories() for event in history.events]
        return b"".join([*events, *(path.read_bytes() for path in self.folder.glob("store.db*"))])

    async def replay(self, **options):
        async with self.engine(**options) as engine:
            replayer = Replayer(workflows=WORKFLOWS, data_converter=engine.client.data_converter, build_id="replay")
            histories = await self.histories()
            for history in histories:
                await replayer.replay_workflow(history)
        if (folder := os.environ.get("BIDE_TEST_RECORD")) and not options and self.store.startswith("sqlite"):
            self._record(histories, Path(folder))

    def _record(self, histories, folder):
        """Add to a release's set: see tests/releases."""
        store = Path(self.store.removeprefix("sqlite:///"))
        if sum(each.stat().st_size for each in store.parent.glob(f"{store.name}*")) < 20_000_000:
            folder /= re.sub(r"\W+", "_", os.environ["PYTEST_CURRENT_TEST"].partition("::")[2].removesuffix(" (call)"))
            shutil.rmtree(folder, ignore_errors=True)
            copy_database(store, folder / "store.db")
            (folder / "histories.json").write_text(json.dumps([(h.workflow_id, h.to_json_dict()) for h in histories]))


class _Opening:
    def __init__(self, site, agents, options):
        self._site, self._agents, self._options = site, agents, options

    async def __aenter__(self):
        # A connection of its own, as another process would have.
        client = await Client.connect(self._site.address, namespace=self._site.namespace)
        self._engine = Engine(self._agents, client=client, **self._options)
        return await self._engine.__aenter__()

    async def __aexit__(self, *_):
        await self._engine.__aexit__()


def _end(process):
    with suppress(psutil.NoSuchProcess):
        process.kill()
    process.wait()
    process.stdout.close()


async def _serve(target, options):
    module, _, name = target.partition(":")
    async with Engine(getattr(importlib.import_module(module), name), **options) as engine:
        serving = asyncio.create_task(engine.serve())
        await asyncio.sleep(0)
        print("ready", flush=True)
        await serving


if __name__ == "__main__":
    asyncio.run(_serve(sys.argv[1], json.loads(sys.argv[2])))
