"""Read a store's URL, and keep its password out of everything that is shown."""

import re
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import quote, unquote

from bide.core.errors import ConfigurationError

_CHOICES = "Set store= or BIDE_STORE to sqlite:///path/to/store.db or postgresql://user:password@host/database."
ENCODE = "Percent-encode any of @ / ? # % and spaces in its user name, password and options."
NO_DRIVER = "A PostgreSQL store needs the psycopg driver. Install bide with its `postgres` extra."


@dataclass(frozen=True)
class Location:
    """Where a store is: a SQLite `file`, or else a libpq `uri`."""

    name: str
    file: Path | None = None
    uri: str = field(default="", repr=False)


def locate(url: str) -> Location:
    found = re.fullmatch(r"([a-z][a-z0-9+]*)://(.*)", str(url).strip("\ufeff \t\r\n"), re.IGNORECASE)
    if not found or "\0" in url:
        # Not quoted, since it may be a connection string with a password.
        raise ConfigurationError(f"The store's setting is not a URL. {_CHOICES}")
    scheme, rest = found[1].lower(), found[2]
    if scheme == "sqlite":
        return _sqlite(rest)
    if scheme in ("postgresql", "postgres", "postgresql+psycopg"):
        return _postgresql(rest)
    raise ConfigurationError(f"bide has no store for {scheme}:// URLs. {_CHOICES}")


def _sqlite(rest: str) -> Location:
    if rest in ("", "/") or ":memory:" in rest.lower() or "mode=memory" in rest.lower():
        raise ConfigurationError(f"An in-memory SQLite store would lose runs' data when the process ends. {_CHOICES}")
    if not rest.startswith("/"):
        raise ConfigurationError(
            "A SQLite URL has three slashes before a relative path, and four before an absolute one: "
            "sqlite:///store.db or sqlite:////var/lib/bide/store.db."
        )
    if re.search(r"\?[^/]*(=|$)", rest):
        raise ConfigurationError("A SQLite store's URL takes no options, since bide sets its own. End it before the ?.")
    file = Path(rest[1:]).expanduser().absolute()
    return Location(f"sqlite:///{file}", file=file)


def _postgresql(rest: str) -> Location:
    authority = re.split(r"[/?]", rest, maxsplit=1)[0]
    tail = rest[len(authority) :]
    if "@" in tail:
        # Part of a password could be taken for the host or the database, and be shown as one.
        raise ConfigurationError(f"The store's PostgreSQL URL is ambiguous. {ENCODE}")
    if find_spec("psycopg") is None:
        raise ConfigurationError(NO_DRIVER)
    login, at, hosts = authority.rpartition("@")
    if not re.fullmatch(r"((\[[^\]]*\]|[^:,]*)(:\d*)?(,|$))*", hosts):
        raise ConfigurationError(f"The port in the store's PostgreSQL URL is not a number. {_CHOICES}")
    login = ":".join(quote(unquote(part), safe="") for part in login.split(":", 1))
    return Location(f"postgresql://{hosts}{tail.partition('?')[0]}", uri=f"postgresql://{login}{at}{hosts}{tail}")
