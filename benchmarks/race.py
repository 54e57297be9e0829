"""Race bide against its peers and against bare Temporal, on the same work, server settings and model.

A step is one model call and one tool call. In each round, each entrant in turn gets a new server, worker and client.
"""

import asyncio
import json
import sys
from collections import defaultdict
from statistics import median
from typing import NamedTuple

from benchmarks import peers
from benchmarks.figures import Figure, number
from benchmarks.rig import Rig, cpu_ms


class Workload(NamedTuple):
    runs: int
    at_once: int
    steps: int
    size: int


class Entrant(NamedTuple):
    module: str
    mode: str = ""


WARM_UP = Workload(4, 2, 2, 200)
CASES = {
    "one": Workload(15, 1, 5, 200),
    "many": Workload(96, 32, 5, 200),
    "long": Workload(1, 1, 100, 4_000),
    "huge": Workload(1, 1, 1_000, 4_000),
}
ENTRANTS = {
    "bide": Entrant("ours"),
    "bide-inline-tool": Entrant("ours", "tool"),
    "bide-inline-all": Entrant("ours", "tool,model"),
    "openai-agents": Entrant("openai_agents"),
    "pydantic-ai": Entrant("pydantic_ai"),
    "langgraph": Entrant("langgraph"),
    "bare": Entrant("bare"),
    "bare-confirm": Entrant("bare", "confirm"),
    "bare-confirm-http": Entrant("bare", "confirm,http"),
    "bare-inline-tool": Entrant("bare", "tool"),
    "bare-inline-all": Entrant("bare", "tool,model"),
    "bare-inline-all-http": Entrant("bare", "tool,model,http"),
}
TEMPORAL_PEERS = ("openai-agents", "pydantic-ai")
SPEED = "steps/s"
PATIENCE = 300


async def race(cases, options, results):
    pythons = {}
    for name in options.entrants:
        module = ENTRANTS[name].module
        if module not in peers.REQUIREMENTS:
            pythons[name] = sys.executable
        elif cases != ["huge"] and (python := peers.python_of(module)):
            pythons[name] = python
            results.versions[name] = peers.versions(module, python)
    rounds = defaultdict(lambda: defaultdict(list))
    for turn in range(options.rounds):
        for name, python in pythons.items():
            workloads = {case: _sized(CASES[case], options.tiny) for case in _played(cases, name, turn)}
            try:
                async for case, measures in _play(ENTRANTS[name], python, workloads):
                    rounds[case][name].append(measures)
                    shown = "  ".join(f"{number(value):>6} {unit}" for unit, value in measures.items())
                    print(f"round {turn + 1}  {name:<20} {case:<4} {shown}", flush=True)
            except Exception:
                results.note_failure(f"race, {name}")
    medians = {
        case: {name: {unit: median(each[unit] for each in runs) for unit in runs[0]} for name, runs in played.items()}
        for case, played in rounds.items()
    }
    for case in (each for each in cases if each in medians):
        figures = _against_long(medians) if case == "huge" else _against_peers(medians[case])
        results.add(f"race.{case}", list(figures), rounds=rounds[case])


def _played(cases, name, turn):
    """Temporal ends the peers' runs long before `huge` does. To save time, bide's inline modes play it only once."""
    plays_huge = "huge" in cases and (name == "bide" or (ENTRANTS[name].module == "ours" and turn == 0))
    wanted = {*cases, "long"} if plays_huge else set(cases) - {"huge"}
    return [case for case in CASES if case in wanted]


def _sized(workload, tiny):
    return workload._replace(runs=min(workload.runs, 3), steps=max(workload.steps // 100, 2)) if tiny else workload


async def _play(entrant, python, workloads):
    if not workloads:
        return
    on_temporal = entrant.module != "langgraph"
    async with Rig(model="parse") as rig:
        roles = ["worker", "client"] if on_temporal else ["client"]
        lanes = [await rig.spawn("-m", "benchmarks.lane", *entrant, role, python=python) for role in roles]

        async def seconds(workload):
            lanes[-1].stdin.write(f"{json.dumps(workload)}\n".encode())
            if not (line := await asyncio.wait_for(lanes[-1].stdout.readline(), PATIENCE)):
                raise AssertionError("The client ended before its runs did.")
            return float(line)

        await seconds(WARM_UP)
        for case, workload in workloads.items():
            steps = workload.runs * workload.steps
            async with rig.writing(workload.runs if on_temporal else 0) as written:
                engine, server = cpu_ms(*lanes), cpu_ms(rig.server.process)
                speed = steps / await seconds(workload)
                engine, server = cpu_ms(*lanes) - engine, cpu_ms(rig.server.process) - server
            measures = {SPEED: speed, "engine CPU ms/step": engine / steps}
            if on_temporal:
                measures["server CPU ms/step"] = server / steps
                measures["history KB/step"] = written.history / steps / 1000
            yield case, measures


def _against_peers(entrants):
    """Each measure against whichever Temporal peer does better on it, or else against the first entrant."""
    rivals = [name for name in TEMPORAL_PEERS if name in entrants]
    against, rivals = ("the better peer", rivals) if rivals else (first := next(iter(entrants)), [first])
    for name, measures in entrants.items():
        for unit, value in measures.items():
            best = (max if unit == SPEED else min)(entrants[rival].get(unit, 0) for rival in rivals)
            yield Figure(name, value, unit, against, best)
        if "langgraph" in entrants and against != "langgraph":
            yield Figure(name, measures[SPEED], SPEED, "langgraph", entrants["langgraph"][SPEED])


def _against_long(medians):
    for name, measures in medians["huge"].items():
        for unit, value in measures.items():
            yield Figure(name, value, unit, "its own long", medians["long"][name][unit])
