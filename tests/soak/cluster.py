"""The soak's own processes, a Temporal server, PostgreSQL and workers, and the faults that befall them."""

import asyncio
import logging
import multiprocessing
import os
import random
import signal
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, suppress
from unittest.mock import patch

from bide.worker.binary import temporal_binary
from bide.worker.devserver import HOST, SETTINGS, DevServer, free_port
from tests.postgres import Postgres
from tests.site import until
from tests.soak import worker
from tests.soak.plans import pick

logger = logging.getLogger("soak")

WORKERS = 3
FAULTS = {
    "worker killed": 35,
    "worker frozen": 22,
    "server killed": 6,
    "worker drained": 22,
    "database killed": 4,
    "server frozen": 3,
    "database restarted": 4,
    "database frozen": 4,
}


class Cluster:
    def __init__(self, folder, environment, seed, sabotages):
        self.faults, self.problems = Counter(), []
        self.eager = seed % 2 == 0
        """Whether the server hands activities out eagerly. Each restart turns it over."""
        self._folder, self._environment, self._sabotages = folder, environment, sabotages
        self._dice, self._unused = random.Random(seed), list(FAULTS)
        self._workers, self._server = {}, None
        self._struck = defaultdict(asyncio.Lock)
        # Importing the SDKs takes seconds. Forked from a process that has them, a new worker is up at once.
        self._processes = multiprocessing.get_context("forkserver")
        self._processes.set_forkserver_preload(["tests.soak.preload"])

    async def __aenter__(self):
        (self._folder / "tried").mkdir()
        (self._folder / worker.LEDGER).touch()
        self._port = free_port()
        self.address = f"{HOST}:{self._port}"
        async with AsyncExitStack() as stack:
            self._database = stack.enter_context(Postgres())
            self.store = self._database.database()
            stack.push_async_callback(self._end_processes)
            await self._start_server()
            await asyncio.gather(*(self._start_worker(f"worker-{number}") for number in range(WORKERS)))
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, error, *_):
        for name, process in self._workers.items():
            if not (error or process.is_alive()):
                self._note_death(name)
        await self._stack.aclose()

    async def strike(self, tasks):
        """Begin the next fault, once its victim is over the last one. Every kind comes before any comes twice."""
        kind = self._unused.pop(0) if self._unused else pick(self._dice, FAULTS)
        victim = kind.split()[0]
        name = self._dice.choice(sorted(self._workers)) if victim == "worker" else victim
        await self._struck[name].acquire()
        # A freeze is as likely to outlast the heartbeat timeout as not, and an outage is mostly short.
        seconds = self._dice.uniform(0, 2 * worker.HEARTBEAT_TIMEOUT if "frozen" in kind else 1)
        tasks.create_task(self._suffer(kind, name, seconds))

    async def _suffer(self, kind, name, seconds):
        logger.info("%s: %s, for %.1f s", name, kind, seconds)
        self.faults[kind] += 1
        try:
            if name == "database":
                await self._fail_database(kind, seconds)
            elif name == "server":
                await self._fail_server(kind, seconds)
            else:
                await self._fail_worker(kind, name, seconds)
        finally:
            self._struck[name].release()
        logger.info("%s is back", name)

    async def _fail_database(self, kind, seconds):
        if kind == "database frozen":
            with self._database.frozen():
                await asyncio.sleep(seconds)
            return
        await asyncio.to_thread(self._database.kill if kind == "database killed" else self._database.stop)
        await asyncio.sleep(seconds)
        await asyncio.to_thread(self._database.start)

    async def _fail_server(self, kind, seconds):
        if kind == "server frozen":
            await _freeze(self._server.process.pid, seconds)
            return
        await self._server.stop()
        await asyncio.sleep(seconds)
        self.eager = not self.eager
        await self._start_server()

    async def _fail_worker(self, kind, name, seconds):
        process = self._workers[name]
        if kind == "worker frozen" and process.is_alive():
            with suppress(ProcessLookupError):
                await _freeze(process.pid, seconds)
                return
            await until(lambda: not process.is_alive())
        if not process.is_alive():
            self._note_death(name)
        elif kind == "worker drained":
            process.terminate()
            with suppress(TimeoutError):
                await until(lambda: not process.is_alive(), 90)
            if process.exitcode != 0:
                self.problems.append(f"{name} (pid {process.pid}) did not drain: its exit code is {process.exitcode}")
        process.kill()
        await until(lambda: not process.is_alive())
        await asyncio.sleep(seconds)
        await self._start_worker(name)

    def _note_death(self, name):
        process = self._workers[name]
        self.problems.append(f"{name} (pid {process.pid}) ended by itself, with code {process.exitcode}")
        logger.error(self.problems[-1])

    async def _start_server(self):
        binary, ui_port = await temporal_binary(), free_port(besides=self._port)
        with patch.dict(SETTINGS, {"system.enableActivityEagerExecution": str(self.eager).lower()}):
            self._server = DevServer.start(binary, self._folder / "temporal.db", self._port, ui_port, durable=False)
        if not await self._server.connect():
            raise self._server.failure("ended")

    async def _start_worker(self, name):
        """A worker refuses to start during an outage, so this tries again, as a supervisor would."""
        environment = {**self._environment, "TEMPORAL_ADDRESS": self.address, "BIDE_STORE": self.store}
        for _ in range(60):
            ours, theirs = self._processes.Pipe(duplex=False)
            with ours, theirs, suppress(EOFError):
                arguments = (self._folder, name, environment, self._sabotages, theirs)
                self._workers[name] = self._processes.Process(target=worker.main, args=arguments)
                self._workers[name].start()
                theirs.close()
                await until(ours.poll, 120)
                return ours.recv()
            await asyncio.sleep(0.5)
        raise RuntimeError(f"{name} does not start. See {self._folder / name}.log")

    async def _end_processes(self):
        for process in self._workers.values():
            if process.pid:
                process.kill()
                process.join()
        if self._server:
            await self._server.stop()


async def _freeze(pid, seconds):
    os.kill(pid, signal.SIGSTOP)
    try:
        await asyncio.sleep(seconds)
    finally:
        os.kill(pid, signal.SIGCONT)
