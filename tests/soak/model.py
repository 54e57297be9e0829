"""The model: it follows each task's plan, notes what it is told, and now and then errs, stalls or breaks off."""

import random
import threading
from collections import Counter, defaultdict

from tests.endpoint import Call, Raw, Says
from tests.soak.plans import pick

FAULTS = {"model error": 3, "model rate limit": 2, "model stream cut": 3, "model stream stalled": 1}
_FAULT_RATE = 0.05


class Model:
    def __init__(self, endpoint, plans, seed):
        self.faults = Counter()
        self.told = defaultdict(set)
        """By call id: each text that was ever sent as its result."""
        self.said = defaultdict(set)
        """By task: the answers that were sent whole."""
        self._endpoint, self._seed, self._asked = endpoint, seed, Counter()
        self._tasks = {task.name: task for plan in plans for task in plan.task.family()}
        endpoint.script(self._reply)

    def _reply(self, request):
        self._endpoint.requests.clear()
        entries = request.entries
        opening = max(i for i, (kind, text, _) in enumerate(entries) if kind == "user" and text.startswith("task "))
        task = self._tasks[entries[opening][1].split()[1]]
        results = {id: text for kind, text, id in entries if kind == "tool"}
        for id, text in results.items():
            self.told[id].add(text)
        step, calls = _next_calls(task, results)
        self._asked[task.name, step] += 1
        asked = self._asked[task.name, step]
        if step == task.fails_at and asked == 1:
            self.faults["model refusal"] += 1
            return Raw(400, {"error": {"type": "invalid_request_error", "message": "refused on purpose"}})

        # Each attempt has its own words, so that a mix of two cannot pass for one.
        words = [f"Try {asked} at step {step} ", f"of {task.name}", f" ends {asked}."]
        dice = random.Random(f"{self._seed} {task.name} {step} {asked}")
        fault = pick(dice, FAULTS) if asked <= 3 and dice.random() < _FAULT_RATE else None
        if fault is None:
            if not calls:
                self.said[task.name].add("".join(words))
            return Says([words[0], *self._pause(dice.random() < 0.3), *words[1:]], calls)
        self.faults[fault] += 1
        if fault == "model error":
            return Raw(dice.choice([500, 503, 529]), "overloaded")
        if fault == "model rate limit":
            return Raw(429, "slow down", {"retry-after": "1"})
        return Says([words[0], *self._pause(True)], calls, then="cut" if fault == "model stream cut" else "stall")

    def _pause(self, wanted):
        """Long enough for a heartbeat to show readers half a reply."""
        if not wanted:
            return []
        gate = threading.Event()
        threading.Timer(0.4, gate.set).start()
        return [gate]


def call_id(job, again=False):
    return job.name.replace(".", "_") + "-again" * again


def _next_calls(task, results):
    for step, jobs in enumerate(task.steps):
        if call_id(jobs[0]) not in results:
            return step, [Call(job.tool, job.arguments, call_id(job)) for job in jobs]
        doubted = [job for job in jobs if job.repeated and "may have" in results[call_id(job)]]
        if doubted and call_id(doubted[0], again=True) not in results:
            return step + 0.5, [Call(job.tool, job.arguments, call_id(job, again=True)) for job in doubted]
    return len(task.steps), []
