"""Run agents while their workers, server, database and model fail, and check bide's promises from outside.

The seed decides the runs and the faults. Their timing is the machine's, so no two soaks are quite alike.
"""

import argparse
import asyncio
import json
import logging
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig

from bide import Engine
from tests.endpoint import Endpoint
from tests.soak import checks
from tests.soak.audit import Audit
from tests.soak.cluster import Cluster
from tests.soak.model import Model
from tests.soak.plans import draw
from tests.soak.sabotage import SABOTAGES
from tests.soak.user import User

_GROUPS_AT_ONCE = 40


def options():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--runs", type=int, default=2_000)
    parser.add_argument("--faults", type=int, default=200, help="of processes; the model's come on top")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--patience", type=float, default=240, help="seconds after which a run counts as stuck")
    parser.add_argument("--sabotage", nargs="*", choices=list(SABOTAGES), help="promises to break; by default, all")
    given = parser.parse_args()
    if given.runs < 1 or given.faults < 0 or not given.patience > 0:
        parser.error("--runs and --patience must be above zero, and --faults cannot be below it")
    given.sabotage = [] if given.sabotage is None else given.sabotage or list(SABOTAGES)
    return given


async def storm(groups, cluster, audit, given):
    """Start the runs and the faults in step, so that every fault meets runs in flight."""
    room, started, struck = asyncio.Semaphore(_GROUPS_AT_ONCE), 0, 0

    async def attend(user):
        with audit.watching(user):
            async with asyncio.timeout(given.patience):
                await user.attend()

    async def take_turns(users):
        async with asyncio.TaskGroup() as turns:
            for user in users:
                with audit.watching(user):
                    await asyncio.wait_for(user.start(), given.patience)
                    audit.seen["started with eager dispatch" if cluster.eager else "started without it"] += 1
                    turns.create_task(attend(user))
        room.release()

    async with asyncio.TaskGroup() as tasks:
        for users in groups:
            await room.acquire()
            if audit.is_hopeless:
                break
            tasks.create_task(take_turns(users))
            await asyncio.sleep(0.1)
            for _ in users:
                if (started := started + 1) % 200 == 0:
                    print(f"{started} runs started, {struck} faults", file=sys.stderr)
            while struck < given.faults * started // given.runs:
                await cluster.strike(tasks)
                struck += 1


async def soak(given, folder):
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    plans = draw(given.seed, given.runs)
    with Endpoint() as endpoint:
        model = Model(endpoint, [plan for group in plans for plan in group], given.seed)
        async with (
            Cluster(folder, endpoint.env, given.seed, given.sabotage) as cluster,
            Engine(address=cluster.address, store=cluster.store) as engine,
        ):
            groups = [[User(engine, plan, given.seed) for plan in group] for group in plans]
            audit = Audit(engine, model, folder)
            await storm(groups, cluster, audit, given)
            await audit.examine(groups, given.patience)
    audit.breaches += [("workers", checks.ERROR, each) for each in cluster.problems]
    audit.breaches += [("model", checks.UNPAIRED, each) for each in endpoint.refusals]
    return audit, {"Faults of processes": cluster.faults, "Faults of the model": model.faults}


def main():
    given, folder, began = options(), Path(tempfile.mkdtemp(prefix="bide-soak-")), time.monotonic()
    logging.basicConfig(filename=folder / "soak.log", level=logging.INFO, format="%(asctime)s %(name)s %(message)s")
    # Otherwise the SDK's core tells the terminal of every request that it retries.
    to_the_log = LoggingConfig(LoggingConfig.default.filter, LogForwardingConfig(logging.getLogger("temporalio")))
    Runtime.set_default(Runtime(telemetry=TelemetryConfig(logging=to_the_log)))
    print(f"Working in {folder}", file=sys.stderr)
    audit, faults = asyncio.run(soak(given, folder))

    print(f"Seed {given.seed}, {time.monotonic() - began:.0f} s")
    breaches = Counter(dict.fromkeys(checks.PROMISES, 0))
    breaches.update(promise for _, promise, _ in audit.breaches)
    for title, counts in {"Runs": audit.runs, **faults, "Calls": audit.calls, "Interrupts": audit.interrupts}.items():
        print(f"{title}: {counts.total()} ({listing(counts)})")
    print(f"Also: {listing(audit.seen)}")
    print(f"Breaches: {breaches.total()} ({listing(breaches)})")
    if not audit.breaches:
        shutil.rmtree(folder)
        return 0
    (folder / "breaches.json").write_text(json.dumps(audit.breaches, indent=1))
    for promise in checks.PROMISES:
        for where, _, detail in [each for each in audit.breaches if each[1] == promise][:5]:
            print(f"{where}: {promise}: {detail[:1_000]}")
    print(f"The logs, the ledger, all breaches and the histories of their runs are in {folder}")
    return 1


def listing(counts):
    return ", ".join(f"{name} {count}" for name, count in sorted(counts.items()))


if __name__ == "__main__":
    sys.exit(main())
