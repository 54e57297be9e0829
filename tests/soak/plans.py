"""What each run's model will call and what its user will do, all drawn from the seed."""

import itertools
import random
from dataclasses import dataclass, field

DESKS = ("chat", "responses", "messages", "batch")
SUBAGENTS = ("helper", "intern")
TOOLS = {
    "charge": 6,
    "post": 2,
    "crash": 1,
    "decline": 1,
    "export": 1,
    "wire": 2,
    "fetch": 3,
    "peek": 3,
    "refund": 6,
    "quiz": 3,
}
MANNERS = {"approve": 4, "edit": 2, "reject": 2, "race": 3, "ignore": 1, "late": 1}


@dataclass
class Job:
    """One tool call. Its name travels in the arguments, so the ledger can tell whose effect it sees."""

    name: str
    tool: str
    amount: int
    seconds: float
    manner: str
    """How its interrupts are answered."""
    repeated: bool
    """The model calls it a second time if it is told that the first may have gone through."""
    task: "Task | None" = None

    @property
    def arguments(self):
        if self.task:
            return {"message": self.task.message}
        deadline = {"deadline": 1.5} if self.tool in ("refund", "quiz") and self.manner in ("ignore", "late") else {}
        return {"job": self.name, "amount": self.amount, "seconds": self.seconds, **deadline}


@dataclass
class Task:
    """What one agent is asked to do: the calls of each reply, and then an answer in words."""

    name: str
    steps: list[list[Job]]
    padding: int = 0
    fails_at: int | None = None
    """The step at which the model refuses once, for good, so that the run fails."""

    @property
    def message(self):
        return f"task {self.name} {'.' * self.padding}".strip()

    def family(self):
        yield self
        for job in itertools.chain(*self.steps):
            if job.task:
                yield from job.task.family()


@dataclass
class Plan:
    task: Task
    agent: str
    session: str | None
    streamed: bool
    cancel: float | str | None
    """Seconds after the start, or "answering" to race the first answer."""
    steer: float | None
    jobs: dict[str, Job] = field(init=False)

    def __post_init__(self):
        self.jobs = {job.name: job for task in self.task.family() for job in itertools.chain(*task.steps)}

    @property
    def id(self):
        return self.task.name


def draw(seed, runs):
    """The plans, in groups that share a session. Most groups are one run with none."""
    dice, groups, number = random.Random(seed), [], 0
    while number < runs:
        size = min(dice.randint(2, 3) if dice.random() < 0.15 else 1, runs - number)
        session = f"session-{number}" if size > 1 else None
        groups.append([_plan(dice, f"run-{number + place}", session) for place in range(size)])
        number += size
    return groups


def pick(dice, weights):
    return dice.choices(list(weights), list(weights.values()))[0]


def _plan(dice, name, session):
    task = _task(dice, name, 0)
    task.padding = 50_000 * (dice.random() < 0.04)
    task.fails_at = dice.randint(0, len(task.steps)) if dice.random() < 0.06 else None
    cancel = dice.choice([dice.uniform(0, 3), "answering"]) if dice.random() < 0.15 else None
    steer = dice.uniform(0, 2) if dice.random() < 0.15 else None
    return Plan(task, dice.choice(DESKS), session, dice.random() < 0.3, cancel, steer)


def _task(dice, name, depth):
    names = (f"{name}.{number}" for number in itertools.count())
    widths = [pick(dice, {1: 6, 2: 3, 4: 1}) for _ in range(pick(dice, {1: 7, 2: 3, 4: 0.5}))]
    return Task(name, [[_job(dice, next(names), depth) for _ in range(width)] for width in widths])


def _job(dice, name, depth):
    delegated = depth < len(SUBAGENTS) and dice.random() < 0.08
    tool = SUBAGENTS[depth] if delegated else pick(dice, TOOLS)
    seconds = 0 if tool == "peek" else pick(dice, {0: 3, 0.2: 3, 1: 3, 2.5: 1})
    task = _task(dice, name, depth + 1) if delegated else None
    repeated = tool in ("charge", "crash", "refund") and dice.random() < 0.5
    return Job(name, tool, dice.randint(1, 999), seconds, pick(dice, MANNERS), repeated, task)
