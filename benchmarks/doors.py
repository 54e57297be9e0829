"""The same few requests through Python, the command line and HTTP. Events are the dicts that JSON gives."""

import json

import aiohttp

from benchmarks.rig import listening
from benchmarks.script import expect
from bide.worker.devserver import HOST, free_port


class Python:
    def __init__(self, rig):
        self._engine = rig.engine

    async def answer(self, message, session=None):
        return (await self._engine.run("clerk", message, session=session)).content

    async def stream(self, message):
        async for event in self._engine.stream("clerk", message):
            yield vars(event)

    async def events(self, run_id):
        async for event in self._engine.get(run_id).events():
            yield vars(event)

    async def approve(self, interrupt):
        await self._engine.get(interrupt.run_id).resume(interrupt.id)

    async def pending(self, user):
        return len([each async for each in self._engine.pending(user_id=user)])


class CLI:
    """Each request is a new process, so each figure includes Python's start."""

    def __init__(self, rig):
        self._rig = rig

    async def answer(self, message, session=None):
        options = ["--session", session] if session else []
        [result] = [each async for each in self._lines("run", "clerk", "-", *options, given=message)]
        return result["content"]

    def stream(self, message):
        return self._lines("run", "clerk", "-", "--stream", "--follow", given=message)

    def events(self, run_id):
        return self._lines("show", run_id)

    async def approve(self, interrupt):
        await self._rig.output("-m", "bide", "resume", interrupt.run_id, interrupt.id)

    async def pending(self, user):
        return len([each async for each in self._lines("pending", "--user", user)])

    async def _lines(self, *command, given=""):
        process = await self._rig.spawn("-m", "bide", *command, "--json")
        process.stdin.write(given.encode())
        process.stdin.close()
        async for line in process.stdout:
            yield json.loads(line)
        expect(await process.wait(), 0, f"The exit code of bide {command[0]}")


class HTTP:
    def __init__(self, session):
        self._session = session

    @classmethod
    async def open(cls, rig):
        port = free_port()
        await rig.spawn("-m", "benchmarks.app", "web", port)
        await listening(port)
        session = aiohttp.ClientSession(f"http://{HOST}:{port}", raise_for_status=True, read_bufsize=1 << 27)
        door = cls(await rig.keep(session))
        await door.page()
        return door

    async def answer(self, message, session=None):
        *_, end = [event async for event in self._start(message, session=session)]
        expect(end["error"], None, "The run's error")
        return end["content"]

    def stream(self, message):
        return self._start(message, stream=True)

    async def events(self, run_id):
        async with self._session.get(f"/runs/{run_id}/events") as response:
            async for line in response.content:
                if line.startswith(b"data:"):
                    yield json.loads(line[5:])

    async def approve(self, interrupt):
        async with self._session.post(f"/runs/{interrupt.run_id}/interrupts/{interrupt.id}/resume", json={}):
            pass

    async def pending(self, user):
        count, more = 0, {}
        while True:
            page = await self.page(user_id=user, limit=200, **more)
            count, more = count + len(page["items"]), {"page": page["next"]}
            if not page["next"]:
                return count

    async def page(self, **query):
        async with self._session.get("/interrupts", params=query) as response:
            return await response.json()

    async def _start(self, message, **options):
        async with self._session.post("/runs", json={"agent": "clerk", "message": message, **options}) as response:
            started = await response.json()
        async for event in self.events(started["id"]):
            yield event
