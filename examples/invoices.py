"""Every hour, read each new invoice in a folder into a typed record, many at once, on a Temporal schedule.

    python examples/invoices.py FOLDER

Each NAME.txt or NAME.pdf there gets a NAME.txt.json or NAME.pdf.json. The schedule also fires once at the start.
"""

import asyncio
import hashlib
import sys
from contextlib import suppress
from datetime import date, timedelta
from pathlib import Path

from pydantic import BaseModel
from temporalio import activity, workflow
from temporalio.client import (
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleAlreadyRunningError,
    ScheduleIntervalSpec,
    ScheduleSpec,
)
from temporalio.worker import Worker

from bide import Agent, BideError, Engine, File


class Invoice(BaseModel):
    supplier: str
    due: date
    total: float


# Inline, since nobody watches a batch stream, and a model call is harmless to repeat.
reader = Agent("reader", model="openai:gpt-6.2-sol", instructions="Read this invoice.", output=Invoice, inline=True)
engine = Engine.local(agents=[reader])


@activity.defn
async def read_new_invoices(folder: str) -> dict[str, str]:
    """Returns what went wrong, by file."""
    problems, at_once = {}, asyncio.Semaphore(32)

    async def read(path: Path) -> None:
        async with at_once:
            data = path.read_bytes()
            message = [File(data=data, media_type="application/pdf")] if path.suffix.lower() == ".pdf" else None
            # An id made from the content: a sweep that is cut short and repeated pays for no document twice.
            run_id = f"invoice-{hashlib.sha256(data).hexdigest()[:24]}"
            try:
                result = await engine.run(reader, message or data.decode("utf-8-sig"), id=run_id)
            except (BideError, UnicodeDecodeError) as error:
                problems[path.name] = f"{run_id}: {error}"
                print(f"{path.name!r} was not read: {error}", file=sys.stderr)
            else:
                Path(f"{path}.json").write_text(result.output.model_dump_json(), encoding="utf-8")

    documents = [each for each in Path(folder).iterdir() if each.suffix.lower() in (".txt", ".pdf")]
    reading = asyncio.gather(*(read(each) for each in documents if not Path(f"{each}.json").exists()))
    while not (await asyncio.wait([reading], timeout=5))[0]:
        activity.heartbeat()
    await reading
    return problems


@workflow.defn(sandboxed=False)
class Sweep:
    @workflow.run
    async def run(self, folder: str) -> dict[str, str]:
        return await workflow.execute_activity(
            read_new_invoices, folder, start_to_close_timeout=timedelta(hours=1), heartbeat_timeout=timedelta(minutes=1)
        )


async def main(folder: Path) -> None:
    async with engine, Worker(engine.client, task_queue="sweeps", workflows=[Sweep], activities=[read_new_invoices]):
        name = f"invoices in {folder}"
        action = ScheduleActionStartWorkflow(Sweep.run, str(folder), id="sweep", task_queue="sweeps")
        hourly = ScheduleSpec(intervals=[ScheduleIntervalSpec(every=timedelta(hours=1))])
        with suppress(ScheduleAlreadyRunningError):
            await engine.client.create_schedule(name, Schedule(action, hourly))
        await engine.client.get_schedule_handle(name).trigger()
        print(f"Watching {folder}. The Temporal UI is at {engine.ui_url}", flush=True)
        await engine.serve()


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]).resolve(strict=True) if len(sys.argv) == 2 else sys.exit(__doc__)))
