"""Once the faults are over: gather the evidence on every run, check it, and replay every history."""

import asyncio
import json
import logging
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress

from temporalio.worker import Replayer

from bide import BideError
from bide.core.protocol import SUBAGENT_MARK
from bide.worker.thread import WORKFLOWS
from tests.site import listed, until
from tests.soak import checks
from tests.soak.worker import LEDGER, short_executions

logger = logging.getLogger("soak")

_MOST_UNFINISHED = 20


class Audit:
    def __init__(self, engine, model, folder):
        self.breaches = []
        """(run, promise, detail)"""
        self.runs, self.calls, self.interrupts, self.seen = Counter(), Counter(), Counter(), Counter()
        self._engine, self._model, self._folder = engine, model, folder
        self._unfinished = set()

    @property
    def is_hopeless(self):
        """So many runs are stuck that starting more would only take long."""
        return len(self._unfinished) >= _MOST_UNFINISHED

    @contextmanager
    def watching(self, user):
        try:
            yield
        except Exception as error:
            logger.exception("%s", user.plan.id)
            self._unfinished.add(user.plan.id)
            promise = checks.STUCK if isinstance(error, TimeoutError) else checks.ERROR
            self.breaches.append((user.plan.id, promise, f"its user met {error!r}"))

    async def examine(self, groups, patience):
        await self._await_quiet(1 if self._unfinished else patience)
        effects = defaultdict(list)
        for line in map(json.loads, (self._folder / LEDGER).read_text().splitlines()):
            effects[line["job"]].append(line)
            self.seen["effects"] += 1
        self._note("ledger", checks.check_keys(effects))
        remaining = iter(groups)

        async def work():
            for users in remaining:
                await self._examine_group(users, effects, patience)

        await asyncio.gather(*(work() for _ in range(8)), self._replay())
        await self._keep_histories()

    async def _await_quiet(self, patience):
        """No workflow may be left running, a subagent's included, and no interrupt open."""

        def running():
            return listed(self._engine.client.list_workflows("ExecutionStatus = 'Running'"))

        async def quiet():
            return not await running()

        with suppress(TimeoutError):
            await until(quiet, patience)
        for each in await running():
            self._unfinished.add(root := each.id.partition(SUBAGENT_MARK)[0])
            self.breaches.append((root, checks.STUCK, f"workflow {each.id} is still running"))
        async for each in self._engine.pending():
            self.breaches.append((each.run_id, checks.STUCK, f"interrupt {each.id} is still pending"))

    async def _examine_group(self, users, effects, patience):
        finished = [user for user in users if user.outcome and user.plan.id not in self._unfinished]
        if len(finished) < len(users):
            self.runs["unfinished"] += len(users) - len(finished)
        for user in finished:
            with self.watching(user):
                async with asyncio.timeout(patience):
                    await self._examine_run(user, effects)
        if (session := users[0].plan.session) and finished == users:
            self.seen["session turns"] += len(prompts := await self._engine.session(session).prompts())
            self._note(users[0].plan.id, checks.check_session(users, prompts))

    async def _examine_run(self, user, effects):
        if isinstance(user.outcome, BideError):
            try:  # A cancel is reported before the run has closed if no worker is there to close it.
                user.outcome = await user.run.result()
            except BideError as error:
                user.outcome = error
        events = await listed(user.run.events())
        self._note(user.plan.id, checks.check_run(user, events, effects, self._model))
        self.runs[events[-1].status] += 1
        self.calls.update(each.status for each in events if each.type == "tool_result")
        self.interrupts.update(each.outcome for each in events if each.type == "answer")
        self.seen.update(f"answers {each.fate}" for _, sent in user.answers.values() for each in sent)
        self.seen.update(
            {
                "edits": sum(each.type == "answer" and each.arguments not in (None, each.shown) for each in events),
                "messages accepted": int(user.steered == "accepted"),
                "reader rejoins": user.rejoins,
                "reader restarts": sum(each.type == "restart" for each in user.read),
                "retries": int(user.retried),
                "subagents": len({each.subagent for each in events} - {None}),
            }
        )

    async def _replay(self):
        client = self._engine.client
        replayer = Replayer(workflows=WORKFLOWS, data_converter=client.data_converter, build_id="soak", debug_mode=True)
        with short_executions():
            async with replayer.workflow_replay_iterator(client.list_workflows().map_histories()) as replays:
                async for each in replays:
                    self.seen["histories replayed"] += 1
                    last = each.history.events[-1]
                    self.seen["continued as new"] += last.HasField(
                        "workflow_execution_continued_as_new_event_attributes"
                    )
                    root = each.history.workflow_id.partition(SUBAGENT_MARK)[0]
                    if each.replay_failure:
                        self.breaches.append((root, checks.REPLAY, str(each.replay_failure)))
                    self._note(root, checks.check_tasks(each.history))

    async def _keep_histories(self):
        for run_id in sorted({where for where, _, _ in self.breaches})[:50]:
            query = f"WorkflowId = '{run_id}' OR WorkflowId STARTS_WITH '{run_id}{SUBAGENT_MARK}'"
            async for history in self._engine.client.list_workflows(query).map_histories():
                name = f"{history.workflow_id.replace('/', '-')}.{history.run_id}.json"
                (self._folder / name).write_text(history.to_json())

    def _note(self, where, breaches):
        self.breaches += [(where, promise, detail) for promise, detail in breaches]
