"""Connect to SQLite or PostgreSQL, run one piece of work there, and say in bide's terms why it failed."""

import re
import socket
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa

from bide.core.errors import BideError, ConfigurationError, UnavailableError
from bide.store import schema
from bide.store.queries import Queries
from bide.store.url import ENCODE, NO_DRIVER, Location

T = TypeVar("T")

LOCK_WAIT = 4
_READ_ONLY = "25006"
# libpq gives no error code for a refused login.
_WRONG_SETTING = re.compile(
    "authentication failed|no password supplied|pg_hba.conf|does not exist|permission denied for|no schema has been"
    "|no such (database|user)|invalid .*value|bad value for|not a database|unable to open database|readonly database"
)


class Connections:
    def __init__(self, location: Location) -> None:
        self._location = location
        self._migrated = False
        self._lock = threading.Lock()
        self._sockets: dict[threading.Event, socket.socket] = {}
        file = location.file
        opener = (lambda: _open_sqlite(file)) if file else _postgresql_opener(location.uri)
        self._engine = sa.create_engine(
            "sqlite://" if file else "postgresql+psycopg://",
            creator=opener,
            poolclass=sa.QueuePool,
            pool_size=0,  # No limit but the number of threads.
            pool_use_lifo=True,
            isolation_level="AUTOCOMMIT",
            hide_parameters=True,
        )
        sa.event.listen(self._engine, "handle_error", _leave_standby)

    def run(self, work: Callable[[Queries], T], *, write: bool, abandoned: threading.Event) -> T:
        """Do the work, in one transaction if it writes. `hang_up(abandoned)` ends it early."""
        for last in (False, True):
            committing = False
            try:
                if not self._migrated:
                    self._migrate(abandoned)
                with self._connect(abandoned) as connection:
                    if write:
                        _begin(connection)
                    result = work(Queries(connection))
                    committing = write
                    connection.commit()
                    return result
            except sa.exc.DBAPIError as error:
                failure = self._explain(error)
                # A pooled connection may have outlived its server. A commit that was cut off may have landed.
                if last or committing or abandoned.is_set() or not error.connection_invalidated:
                    break
        raise failure

    def hang_up(self, abandoned: threading.Event) -> None:
        """Free the thread that waits on a silent server. No driver setting bounds that wait."""
        abandoned.set()
        with self._lock, suppress(KeyError, OSError):
            self._sockets[abandoned].shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for abandoned in list(self._sockets):
            self.hang_up(abandoned)
        self._engine.dispose()

    def _migrate(self, abandoned: threading.Event) -> None:
        with self._connect(abandoned) as connection:
            if not schema.is_current(connection):
                _begin(connection)
                schema.migrate(connection)
                connection.commit()
        self._migrated = True

    @contextmanager
    def _connect(self, abandoned: threading.Event) -> Iterator[sa.Connection]:
        with self._engine.connect() as connection:
            if self._location.file:
                yield connection
                return
            driver: Any = connection.connection.driver_connection
            # A duplicate, so that hanging up can never hit a descriptor that was closed and given out again.
            self._sockets[abandoned] = socket.socket(fileno=socket.dup(driver.fileno()))
            try:
                yield connection
            finally:
                with self._lock:
                    self._sockets.pop(abandoned).close()

    def _explain(self, error: sa.exc.DBAPIError) -> BideError:
        cause = str(error.orig).strip().partition("\n")[0].rstrip(".")
        name = self._location.name
        # Once the store has worked, such an error is more likely a passing one, as when a password is rotated.
        if not self._migrated and _WRONG_SETTING.search(cause):
            return ConfigurationError(f"The store {name} cannot be used: {cause}. Correct store= or BIDE_STORE.")
        return UnavailableError(
            f"The store {name} is unavailable: {cause}. Check the database, and store= or BIDE_STORE."
        )


def _leave_standby(failed: sa.engine.ExceptionContext) -> None:
    """After a failover, connections to the old primary may live on, read-only. Only new ones reach its successor."""
    if getattr(failed.original_exception, "sqlstate", None) == _READ_ONLY:
        failed.is_disconnect = True


def _begin(connection: sa.Connection) -> None:
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        return
    # Set for each transaction, since poolers such as PgBouncer refuse or share a connection's settings.
    connection.exec_driver_sql(
        f"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '{LOCK_WAIT}s'; "
        "SET LOCAL idle_in_transaction_session_timeout = '60s'"
    )


def _open_sqlite(file: Path) -> sqlite3.Connection:
    if not file.parent.is_dir():
        raise ConfigurationError(f"The store's folder {file.parent} does not exist. Create it, or correct the URL.")
    connection = sqlite3.connect(file, timeout=LOCK_WAIT, isolation_level=None, check_same_thread=False)
    if file.is_file() and file.stat().st_size == 0:
        with suppress(PermissionError):  # Another user made the file, and chose who may read it.
            file.chmod(0o600)
    deadline = time.monotonic() + LOCK_WAIT
    while True:
        try:
            connection.executescript(
                "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA journal_size_limit=16777216"
            )
            return connection
        except sqlite3.Error as error:
            # When two switch a new file to WAL at once, SQLite refuses one without waiting.
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                connection.close()
                raise
            time.sleep(0.01)


def _postgresql_opener(uri: str) -> Callable[[], Any]:
    try:
        import psycopg
    except ImportError:
        raise ConfigurationError(NO_DRIVER) from None
    given = None
    with suppress(psycopg.Error, UnicodeError):  # libpq's complaint quotes the URL.
        given = psycopg.conninfo.conninfo_to_dict(uri)
    if given is None:
        raise ConfigurationError(f"The store's PostgreSQL URL is malformed, or has an unknown option. {ENCODE}")
    defaults = {"connect_timeout": LOCK_WAIT, "keepalives_idle": 30, "application_name": "bide"}
    settings: dict[str, Any] = defaults | {"client_encoding": "utf8"} | given
    # Prepared statements do not survive a pooler.
    return lambda: psycopg.connect(**settings, prepare_threshold=None)
