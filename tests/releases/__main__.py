"""Record the set of the version in pyproject.toml, replacing one that is there."""

import asyncio
import os
import subprocess
import sys
import tarfile
import tempfile
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from bide import Engine, ProviderError
from tests.releases import LARGE, agents, copy_database

HERE = Path(__file__).parent


async def fill(home):
    async with Engine.local(agents(lambda request: ProviderError("down")), home=home) as engine:
        with suppress(ProviderError):
            await engine.run("desk", "read", id="failed")
    async with Engine.local(agents(), home=home) as engine:
        await engine.run("desk", "read", id="finished", session="chat")
        await engine.run("desk", LARGE, session="chat")
        await engine.run("desk", "refund", id="parked", session="chat", labels={"team": "a"})
        await engine.run("desk", "delegate", id="parked-below", context=LARGE)
        paused = await engine.run("desk", "refund", id="half-answered")
        await engine.get(paused.run_id).resume(paused.interrupts[0].id, arguments={"amount": 3})
        await engine.get(paused.run_id).wait()
        return (await engine.run("desk", "refund", id="rebuilt-later")).prompt


def pack(folder, archive):
    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(archive, "w:xz") as tar:
        tar.add(folder, arcname=".", filter=anonymous)


def main():
    target = HERE / version("bide")
    target.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        histories, live, home = (Path(scratch, name) for name in ("histories", "live", "home"))
        replaying = [str(each) for each in HERE.parent.glob("test_*.py") if "site.replay()" in each.read_text()]
        command = [sys.executable, "-m", "pytest", "-q", "-n", "3", *replaying]
        subprocess.run(command, env={**os.environ, "BIDE_TEST_RECORD": str(histories)}, check=True)
        pack(histories, target / "histories.tar.xz")

        prompt = asyncio.run(fill(live))
        for database in live.rglob("*.db"):
            copy_database(database, home / database.relative_to(live))
        (home / "prompt.json").write_text(prompt.model_dump_json())
        pack(home, target / "home.tar.xz")


if __name__ == "__main__":
    main()
