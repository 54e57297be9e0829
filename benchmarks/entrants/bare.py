"""The floor: plain Temporal workflows of the same shape as bide's, on a worker that is set up like bide's.

The mode is a list of words. `tool` and `model` make that activity local. `confirm` has the tool await one heartbeat
first. `http` has the model activity post the conversation through the OpenAI SDK, and without it nothing is called.
`store` turns on the SDK's external storage, as bide must. No payload here is large enough to use it.
"""

import asyncio
import time
import uuid
from datetime import timedelta

import uvloop
from pydantic_core import to_json
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.converter import DataConverter
from temporalio.worker import PollerBehaviorSimpleMaximum, Worker

from benchmarks.script import INSTRUCTIONS, Script, record
from bide.store.access import Access
from bide.store.values import data_converter

QUEUE = "bare"
TIMEOUT = timedelta(minutes=5)


class Activities:
    def __init__(self, client, mode):
        self.client, self.confirms, self.sdk = client, "confirm" in mode, None
        self.conversations = {}
        if "http" in mode:
            import openai

            self.sdk = openai.AsyncOpenAI(http_client=openai.DefaultAioHttpClient(), max_retries=0)

    @activity.defn
    async def model(self, prompt: str) -> str | None:
        if not self.sdk:
            return Script.read(prompt).answer
        opening = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": prompt}]
        messages = self.conversations.setdefault(activity.info().workflow_id, opening)
        # Not create(), which walks the whole conversation in Python.
        body = to_json({"model": "scripted", "messages": messages})
        completion = await self.sdk.post("/chat/completions", cast_to=object, content=body)
        messages.append(completion["choices"][0]["message"])
        return messages[-1]["content"]

    @activity.defn
    async def tool(self, key: int, size: int) -> str:
        info = activity.info()
        if self.confirms:
            await self.client.get_async_activity_handle(task_token=info.task_token).heartbeat("started")
        result = record(key, size)
        if messages := self.conversations.get(info.workflow_id):
            messages.append({"role": "tool", "tool_call_id": messages[-1]["tool_calls"][0]["id"], "content": result})
        return result

    @activity.defn
    async def now(self, confirm: bool) -> float:
        if confirm:
            await self.client.get_async_activity_handle(task_token=activity.info().task_token).heartbeat("started")
        return time.time()


@workflow.defn(sandboxed=False)
class Steps:
    @workflow.run
    async def run(self, prompt: str, mode: str) -> str:
        def call(name, *args):
            execute = workflow.execute_local_activity if name in mode else workflow.execute_activity
            return execute(name, args=args, start_to_close_timeout=TIMEOUT)

        script = Script.read(prompt)
        for key in range(script.steps):
            await call("model", prompt)
            await call("tool", key, script.size)
        return await call("model", prompt)


@workflow.defn(sandboxed=False)
class Parked:
    """Waits for a signal, and returns the time at which the next activity began."""

    approved = False

    @workflow.signal
    def approve(self) -> None:
        self.approved = True

    @workflow.query
    def is_waiting(self) -> bool:
        return not self.approved

    @workflow.run
    async def run(self, careful: bool) -> float:
        """Being `careful` takes bide's steps: a local activity to record the verdict, and a confirmed start."""
        await workflow.wait_condition(lambda: self.approved)
        if careful:
            await workflow.execute_local_activity("now", False, start_to_close_timeout=TIMEOUT)
        return await workflow.execute_activity("now", careful, start_to_close_timeout=TIMEOUT)


async def park(client, careful=False):
    handle = await client.start_workflow(Parked.run, careful, id=uuid.uuid4().hex, task_queue=QUEUE)
    await handle.query(Parked.is_waiting)  # Answered only once the worker has taken it this far.
    return handle


async def serve(address, mode):
    async def work():
        converter = data_converter(Access(None, patient=False), None) if "store" in mode else DataConverter.default
        client = await Client.connect(address, data_converter=converter)
        own = Activities(client, mode)
        await Worker(
            client,
            task_queue=QUEUE,
            workflows=[Steps, Parked],
            activities=[own.model, own.tool, own.now],
            debug_mode=True,  # Runs workflow code on the event loop, with no pool of threads.
            workflow_task_poller_behavior=PollerBehaviorSimpleMaximum(40),
        ).run()

    await asyncio.to_thread(uvloop.run, work())


async def connect(address, mode):
    client = await Client.connect(address)
    return lambda prompt: client.execute_workflow(Steps.run, args=[prompt, mode], id=uuid.uuid4().hex, task_queue=QUEUE)
