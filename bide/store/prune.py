"""Delete the stored values that no run, schedule or session needs any more."""

import asyncio
import re
import sqlite3
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta
from operator import methodcaller

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import (
    DescribeScheduleRequest,
    DescribeWorkflowExecutionRequest,
)
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from bide.core.data import Duration, seconds
from bide.core.errors import UnavailableError
from bide.core.protocol import SUBAGENT_MARK
from bide.store.scope import RPC_TIMEOUT, scope_of
from bide.store.sql import Store

BATCH = 200
AT_ONCE = 16

# The working lists go in a scratch database on disk, so that memory does not grow with the store.
SCRATCH = """
    CREATE TABLE value (key TEXT PRIMARY KEY, parent TEXT, owner BLOB, size INTEGER) WITHOUT ROWID;
    CREATE INDEX by_parent ON value (parent);
    CREATE TABLE page (key TEXT PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE held (owner BLOB PRIMARY KEY) WITHOUT ROWID;
"""
# `owner` is null for a value that stays whoever owns it. Children come first, since a page with one is never deleted.
UNUSED = """
    WITH RECURSIVE needed (key) AS (
        SELECT key FROM page
        UNION SELECT key FROM value WHERE owner IS NULL OR owner IN held
        UNION SELECT parent FROM needed JOIN value USING (key) WHERE parent IS NOT NULL
    ), tree (key, size, depth) AS (
        SELECT key, size, 0 FROM value WHERE parent IS NULL OR parent NOT IN (SELECT key FROM value)
        UNION ALL SELECT value.key, value.size, depth + 1 FROM tree JOIN value ON value.parent = tree.key
    )
    SELECT key, size FROM tree WHERE key NOT IN needed ORDER BY depth DESC
"""


@dataclass(frozen=True)
class Pruned:
    """What was deleted, or would be in a dry run, and what stays of this cluster's and namespace's values."""

    values: int
    bytes: int
    kept_values: int
    kept_bytes: int


async def prune(store: Store, client: Client, *, dry_run: bool = False, spare: Duration = timedelta(hours=1)) -> Pruned:
    """Delete this namespace's values whose runs Temporal has forgotten, but for those written within `spare`.

    A value is written before the run that refers to it starts, so `spare` is what makes this safe beside workers.
    """
    margin = seconds(spare, "spare") or 0
    before = await store.run(lambda sql: sql.now()) - margin
    with closing(sqlite3.connect("")) as scratch:
        scratch.executescript(SCRATCH)
        try:
            values, size = await _survey(store, scratch, await scope_of(client), before)
            await _find_held(client, scratch)
        except RPCError as error:
            raise UnavailableError(
                f"Temporal did not say which runs namespace {client.namespace!r} holds, so nothing was pruned: "
                f"{error.message} Check the address, the namespace and this client's rights."
            ) from None
        deleted = freed = 0
        for batch in _batches(scratch.execute(UNUSED)):
            gone = set(batch) if dry_run else await _delete(store, batch, before)
            deleted += len(gone)
            freed += sum(batch[key] for key in gone)
    return Pruned(deleted, freed, values - deleted, size - freed)


async def _survey(store: Store, scratch: sqlite3.Connection, scope: str, before: float) -> tuple[int, int]:
    """List the sessions' pages and every value. Returns the number and size of this scope's."""
    # Sessions first: a page that one gains later is a child of a page listed here, or recent.
    after = ""
    while pages := await store.run(methodcaller("session_pages", after)):
        after = pages[-1]
        scratch.executemany("INSERT OR IGNORE INTO page VALUES (?)", [(key,) for key in pages])
    count = size = 0
    after = ""
    while rows := await store.run(methodcaller("listing", after)):
        after = rows[-1].key
        for row in rows:
            ours = row.scope == scope
            owner = _encode(row.run_id) if ours and row.run_id and row.written_at <= before else None
            scratch.execute("INSERT INTO value VALUES (?, ?, ?, ?)", (row.key, row.parent, owner, row.size))
            count += ours
            size += row.size * ours
    return count, size


async def _find_held(client: Client, scratch: sqlite3.Connection) -> None:
    hold = "INSERT OR IGNORE INTO held VALUES (?)"
    owners = scratch.execute("SELECT DISTINCT owner FROM value WHERE owner IS NOT NULL")
    while batch := owners.fetchmany(AT_ONCE):
        held = await asyncio.gather(*(_is_held(client, owner.decode(errors="surrogatepass")) for (owner,) in batch))
        scratch.executemany(hold, [row for row, yes in zip(batch, held, strict=True) if yes])
    async for owner in _scheduled_owners(client):
        scratch.execute(hold, (_encode(owner),))


async def _is_held(client: Client, run_id: str) -> bool:
    """Whether Temporal holds this run, or one of which it is a subagent."""
    for end in (
        len(run_id),
        *(found.start() for found in re.finditer(f"(?<=.)(?={SUBAGENT_MARK})", run_id, re.DOTALL)),
    ):
        execution = WorkflowExecution(workflow_id=_encode(run_id[:end]).decode(errors="replace"))
        request = DescribeWorkflowExecutionRequest(namespace=client.namespace, execution=execution)
        try:
            await client.workflow_service.describe_workflow_execution(request, retry=True, timeout=RPC_TIMEOUT)
            return True
        except RPCError as error:
            # The input of a start that was refused for its id is stored too, and no run can have that id.
            if error.status not in (RPCStatusCode.NOT_FOUND, RPCStatusCode.INVALID_ARGUMENT):
                raise
    return False


async def _scheduled_owners(client: Client) -> AsyncIterator[str]:
    """A schedule's input is stored under its action's Workflow ID, and each of its runs adds a time to that id."""
    async for entry in await client.list_schedules(rpc_timeout=RPC_TIMEOUT):
        # The bare request, since the SDK's would fetch and decode the input.
        request = DescribeScheduleRequest(namespace=client.namespace, schedule_id=entry.id)
        try:
            found = await client.workflow_service.describe_schedule(request, retry=True, timeout=RPC_TIMEOUT)
            yield found.schedule.action.start_workflow.workflow_id
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
    async for run in client.list_workflows("TemporalScheduledById IS NOT NULL", rpc_timeout=RPC_TIMEOUT):
        yield re.sub(r"-\d{4}-\d\d-\d\dT[\d:.]+Z$", "", run.id)


async def _delete(store: Store, sizes: dict[str, int], before: float) -> set[str]:
    """The database checks each value again as it deletes it, in case a worker has used it since the survey."""
    return await store.run(lambda sql: sql.delete_unused(list(sizes), before), write=True, size=sum(sizes.values()))


def _batches(unused: Iterable[tuple[str, int]]) -> Iterator[dict[str, int]]:
    """Few and small enough for a short transaction, since SQLite's other writers wait for it."""
    batch: dict[str, int] = {}
    for key, size in unused:
        batch[key] = size
        if len(batch) == BATCH or sum(batch.values()) > 20_000_000:
            yield batch
            batch = {}
    if batch:
        yield batch


def _encode(run_id: str) -> bytes:
    return run_id.encode(errors="surrogatepass")
