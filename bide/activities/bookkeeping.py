"""The short activities by which a run writes to the store and reads its own history."""

from bide.activities.attempt import Attempt
from bide.activities.host import Host
from bide.activities.transcripts import View
from bide.core.protocol import Report, Task
from bide.history.reader import History
from bide.store.rebuilds import already_answered
from bide.store.sessions import Lease


async def save_transcript(host: Host, attempt: Attempt, task: Task) -> Report:
    view, run_id = await host.transcripts.view(task.at, tail=True), attempt.run_id
    page = await host.pages.seal(view.page, view.turn, view.tail, run_id)
    if view.start.session and page:
        await Lease(host.access, host.client, view.start.session).save(run_id, view.page, page)
    host.transcripts.forget()
    return Report(page=page)


async def record_answer(host: Host, attempt: Attempt, task: Task) -> Report:
    view = await host.transcripts.view(task.at, tail=False)
    await claim_interrupts(host, attempt, view, task.interrupt_ids or [])
    return Report()


async def claim_interrupts(host: Host, attempt: Attempt, view: View, interrupt_ids: list[str]) -> None:
    # With the turn, since a Workflow ID can be used again once Temporal has forgotten it.
    owner = f"{view.turn} {attempt.run_id}"
    if other := await host.access(lambda store: store.claim(interrupt_ids, owner)):
        raise already_answered(other.partition(" ")[2])


async def read_verdict(host: Host, attempt: Attempt, task: Task) -> Report:
    """A workflow cannot see when a signal was recorded. The history can."""
    history = History(host.client, attempt.run_id, patient=True)
    record = await history.record(attempt.info.workflow_run_id or "")
    return Report(answer=record.ledger.closed.get((task.interrupt_ids or [""])[0]))
