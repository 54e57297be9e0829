"""The store's tables, and the migrations that bring a database up to them."""

from collections.abc import Callable

import sqlalchemy as sa

from bide.core.errors import ConfigurationError


class Name(sa.TypeDecorator[str]):
    """Any text, compared exactly. Kept as bytes, since PostgreSQL's text refuses NUL and depends on its encoding."""

    impl = sa.LargeBinary
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> bytes | None:
        return None if value is None else value.encode(errors="surrogatepass")

    def process_result_value(self, value: bytes | None, dialect: sa.Dialect) -> str | None:
        return None if value is None else value.decode(errors="surrogatepass")


tables = sa.MetaData()
versions = sa.Table("bide_schema", tables, sa.Column("version", sa.Integer, primary_key=True, autoincrement=False))
values = sa.Table(
    "bide_values",
    tables,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("parent", sa.Text, index=True),
    sa.Column("scope", Name, nullable=False),
    sa.Column("run_id", Name, nullable=False),
    sa.Column("size", sa.BigInteger, nullable=False),
    sa.Column("written_at", sa.Double, nullable=False),
    # Last, so that SQLite reads the other columns without walking through it.
    sa.Column("data", sa.LargeBinary, nullable=False),
)
sessions = sa.Table(
    "bide_sessions",
    tables,
    sa.Column("id", Name, primary_key=True),
    sa.Column("page", sa.Text, index=True),
    sa.Column("queue", sa.Text, nullable=False),
    sa.Column("version", sa.BigInteger, nullable=False),
)
claims = sa.Table(
    "bide_claims",
    tables,
    sa.Column("interrupt_id", Name, primary_key=True),
    sa.Column("owner", Name, nullable=False),
)

MIGRATIONS: list[Callable[[sa.Connection], object]] = []
"""The first takes version 1 to 2, and so on. To change a table above, append the step that changes an existing one."""

MIGRATION_LOCK = int.from_bytes(b"bide")


def is_current(connection: sa.Connection) -> bool:
    return _version(connection) == len(MIGRATIONS) + 1


def migrate(connection: sa.Connection) -> None:
    """Create or upgrade the tables, inside the caller's write transaction."""
    if connection.dialect.name == "postgresql":
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(MIGRATION_LOCK)))
    version = _version(connection)
    if version == 0:
        tables.create_all(connection)
    else:
        for step in MIGRATIONS[version - 1 :]:
            step(connection)
    connection.execute(versions.delete())
    connection.execute(versions.insert().values(version=len(MIGRATIONS) + 1))


def _version(connection: sa.Connection) -> int:
    if not sa.inspect(connection).has_table(versions.name):
        return 0
    version: int = connection.scalar(sa.select(versions.c.version)) or 0
    if version > len(MIGRATIONS) + 1:
        raise ConfigurationError(
            f"The store has schema version {version}, from a newer bide, and this one knows only up to "
            f"{len(MIGRATIONS) + 1}. Upgrade bide, or set store= or BIDE_STORE to another database."
        )
    return version
