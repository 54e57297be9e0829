"""Find the user's object that MODULE:ATTR names."""

import asyncio
import difflib
import importlib
import inspect
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from temporalio.converter import PayloadCodec

from bide.agents.agent import Agent
from bide.agents.tools import Tool
from bide.client.engine import Engine
from bide.core.errors import BideError, ConfigurationError

_PACKAGE = str(Path(__file__).parent.parent)


async def load(target: str) -> Any:
    """The attribute or, if that is a function, what it returns."""
    source, colon, name = (part.strip() for part in target.rpartition(":"))
    if not colon:
        source, name = name, ""
    if not source or (source.startswith(".") and not source.endswith(".py")):
        raise ConfigurationError(f"{target!r} is not MODULE:ATTR. Write it like app:support or src/app.py:support.")
    module = _import(source)
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            choices = [f"{source}:{key}" for key, each in vars(module).items() if isinstance(each, Agent | Engine)]
            # With its file, since the name may have found another module than the user's, such as Python's `email`.
            where = f"{source} ({getattr(module, '__file__', None) or 'no file'})"
            problem = f"{where} has no attribute {name!r}" if name else f"{source!r} names no attribute"
            raise ConfigurationError(f"{problem}. Write {' or '.join(choices) or 'MODULE:ATTR'}.")
        found = getattr(found, part)
    if _is_factory(found):
        with _users_code(f"Calling {target}"):
            found = found()
            found = await found if inspect.isawaitable(found) else found
    return found


async def load_codec(target: str | None) -> PayloadCodec | None:
    if target is None:
        return None
    if not isinstance(codec := await load(target), PayloadCodec):
        raise ConfigurationError(f"--codec takes a PayloadCodec, and {target} is of type {type(codec).__name__}.")
    return codec


def _is_factory(found: Any) -> bool:
    """A tool is callable too, and naming one by mistake must not run it."""
    try:
        inspect.signature(found).bind()
    except (TypeError, ValueError):
        return False
    return not isinstance(found, Tool)


def _import(source: str) -> ModuleType:
    folder, name, path = Path.cwd(), source, None
    if source.endswith(".py") or "/" in source:
        path = Path(source).expanduser().absolute()
        if not path.is_file() or path.suffix != ".py":
            raise ConfigurationError(f"There is no Python file {path}. Check the path before the colon.")
        folder, name = path.parent, path.stem
        while (folder / "__init__.py").exists():  # Under its full name, its relative imports work.
            folder, name = folder.parent, f"{folder.name}.{name}"
    sys.path[:0] = dict.fromkeys([str(folder), str(Path.cwd())])
    with _users_code(f"Importing {source}"):
        try:
            module = importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            module = None
    if path and not (module and path.samefile(getattr(module, "__file__", None) or folder)):
        raise ConfigurationError(f"{path} cannot be imported as {name!r}: that name is taken or has a dot. Rename it.")
    if module is None:
        near = difflib.get_close_matches(name.partition(".")[0].lower(), [each.stem for each in folder.glob("*.py")], 1)
        remedy = "Run this in your project's folder, or give the path of a .py file."
        raise ConfigurationError(
            f"There is no module {name!r} in {folder} or among the installed packages. "
            + (f"Did you mean {near[0]}:ATTR?" if near else remedy)
        )
    return module


@contextmanager
def _users_code(what: str) -> Iterator[None]:
    """Report an error with the user's own frames, and none of ours or the import system's."""
    try:
        yield
    except Exception as error:
        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = [
            frame
            for frame in report.stack
            if not frame.filename.startswith((_PACKAGE + "/", "<frozen "))
            and frame.filename not in (importlib.__file__, inspect.getfile(contextmanager))
        ]
        lines = "".join(report.format(chain=not isinstance(error, BideError)))
        if any(frame.filename == asyncio.runners.__file__ for frame in report.stack):
            lines += 'bide has an event loop running. Put asyncio.run(...) under `if __name__ == "__main__":`.'
        raise ConfigurationError(f"{what} failed:\n{lines.rstrip()}") from None
