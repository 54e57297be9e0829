"""The store's SQL. Statements are built once, since building one costs more than running it."""

import secrets
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy import bindparam as given
from sqlalchemy.dialects import postgresql, sqlite

from bide.store.schema import claims, sessions, values

LISTED = 2_000

# The database's clock, so that workers and `bide prune` need not agree on the time.
NOW = {
    "postgresql": sa.literal_column("extract(epoch from clock_timestamp())", sa.Double),
    "sqlite": sa.literal_column("(julianday('now') - 2440587.5) * 86400.0", sa.Double),
}
INSERT: dict[str, Any] = {"postgresql": postgresql.insert, "sqlite": sqlite.insert}
PUT = {
    name: insert(values)
    .values(written_at=NOW[name])
    .on_conflict_do_update(index_elements=["key"], set_={"written_at": NOW[name]})
    for name, insert in INSERT.items()
}
# Counted, since RETURNING needs SQLite 3.35, which is newer than what some supported Linux releases have.
ADD_SESSION = {
    name: insert(sessions).on_conflict_do_nothing().execution_options(preserve_rowcount=True)
    for name, insert in INSERT.items()
}
ADD_CLAIM = {name: insert(claims).on_conflict_do_nothing() for name, insert in INSERT.items()}

AMONG_KEYS = values.c.key.in_(given("keys", expanding=True))
GET = sa.select(values.c.key, values.c.size, sa.case((values.c.size <= given("most"), values.c.data))).where(AMONG_KEYS)
LINKS = sa.select(values.c.key, values.c.parent)
CHAIN = LINKS.where(values.c.key == given("key")).cte(recursive=True)
# A subquery where a join would do, since PostgreSQL may plan the join as a scan of the table for each link.
PARENT = sa.select(values.c.parent).where(values.c.key == CHAIN.c.parent).scalar_subquery()
FOUND = sa.select(values.c.key).where(values.c.key == CHAIN.c.parent).scalar_subquery()
ANCESTRY = sa.select(CHAIN.union_all(sa.select(FOUND, PARENT).where(CHAIN.c.parent.is_not(None))))

THIS_SESSION = sessions.c.id == given("session")
AS_READ = THIS_SESSION & (sessions.c.version == given("read"))
SESSION = sa.select(sessions.c.page, sessions.c.queue, sessions.c.version).where(THIS_SESSION)
SWAP_SESSION = sessions.update().where(AS_READ)
DELETE_SESSION = sessions.delete().where(AS_READ)
CLAIMANTS = sa.select(claims.c.owner).where(claims.c.interrupt_id.in_(given("ids", expanding=True)))

CHILD = values.alias()
DELETE_UNUSED = values.delete().where(
    values.c.key == given("unused"),
    values.c.written_at <= given("before"),
    ~sa.exists().where(CHILD.c.parent == values.c.key),
    ~sa.exists().where(sessions.c.page == values.c.key),
)


class Queries:
    """Each method runs on one of the store's threads, and a writing one inside a transaction."""

    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection
        self._run = connection.execute
        self._dialect = connection.dialect.name

    def now(self) -> float:
        return float(self._run(sa.select(NOW[self._dialect])).scalar_one())

    def put(self, rows: Sequence[dict[str, Any]]) -> None:
        self._run(PUT[self._dialect], rows)

    def get(self, keys: Sequence[str], most: int) -> dict[str, bytes | int]:
        """The values that exist. One of more than `most` bytes is given as its size."""
        rows = self._run(GET, {"keys": keys, "most": most})
        return {key: size if data is None else data for key, size, data in rows}

    def parents(self, key: str) -> dict[str, str | None]:
        return {key: parent for key, parent in self._run(ANCESTRY, {"key": key}).all() if key}

    def session(self, id: str) -> Sequence[Any] | None:
        return self._run(SESSION, {"session": id}).first()

    def swap_session(self, id: str, page: str | None, queue: str, version: int) -> bool:
        # Random, since a count would start over when a session is deleted, and let a stale writer match it again.
        row = {"page": page, "queue": queue, "version": 1 + secrets.randbits(62)}
        if version == 0:
            return self._run(ADD_SESSION[self._dialect], row | {"id": id}).rowcount == 1
        return self._run(SWAP_SESSION, row | {"session": id, "read": version}).rowcount == 1

    def delete_session(self, id: str, version: int) -> bool:
        if version == 0:
            return self.session(id) is None
        return self._run(DELETE_SESSION, {"session": id, "read": version}).rowcount == 1

    def claim(self, ids: Sequence[str], owner: str) -> str | None:
        # Inserting first makes rivals wait for each other's rows, and one order keeps them from deadlock.
        self._run(ADD_CLAIM[self._dialect], [{"interrupt_id": id, "owner": owner} for id in sorted(set(ids))])
        rival = next((each for each in self.claimants(ids) if each != owner), None)
        if rival is not None:
            self._connection.rollback()
        return rival

    def claimants(self, ids: Sequence[str]) -> list[str]:
        batches = (ids[start : start + 500] for start in range(0, len(ids), 500))
        return [owner for batch in batches for owner in self._run(CLAIMANTS, {"ids": list(batch)}).scalars()]

    def session_pages(self, after: str) -> Sequence[str]:
        page = sessions.c.page
        return self._run(sa.select(page).where(page > after).order_by(page).limit(LISTED)).scalars().all()

    def listing(self, after: str) -> Sequence[Any]:
        """Values without their data, in the order of their keys."""
        columns = (column for column in values.c if column.name != "data")
        return self._run(sa.select(*columns).where(values.c.key > after).order_by(values.c.key).limit(LISTED)).all()

    def delete_unused(self, keys: Sequence[str], before: float) -> set[str]:
        """Delete, in order, those that nothing refers to and that are old. Returns the keys that are gone."""
        self._run(DELETE_UNUSED, [{"unused": key, "before": before} for key in keys])
        return set(keys) - set(self._run(LINKS.where(AMONG_KEYS), {"keys": keys}).scalars())
