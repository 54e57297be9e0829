"""Run a command to its exit code, with a message and no traceback for whatever a user can put right."""

import asyncio
import gc
import os
import signal
import sys
import time
from collections.abc import Coroutine
from typing import Any, NoReturn

from bide.cli.terminal import remark
from bide.core import errors

FAILED, USAGE, WAITING, REFUSED, UNREACHABLE = 1, 2, 3, 4, 5
CLOSED_PIPE = 141

_CODES: dict[type[errors.BideError], int] = {
    errors.ConfigurationError: USAGE,
    errors.InvalidAnswerError: USAGE,
    errors.LimitExceededError: USAGE,
    errors.RunNotFoundError: REFUSED,
    errors.RunConflictError: REFUSED,
    errors.SessionBusyError: REFUSED,
    errors.InterruptNotPendingError: REFUSED,
    errors.UnavailableError: UNREACHABLE,
}
_STOPS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


def finish(command: Coroutine[Any, Any, int | None]) -> NoReturn:
    gc.freeze()  # What has been imported stays to the end, and need not be searched again, not even on exit.
    gc.enable()
    try:
        code = asyncio.run(_until_stopped(command))
    except errors.BideError as error:
        remark(f"Error: {error}")
        # An error that names its run is how that run ended, and no fault of this command.
        code = next((code for kind, code in _CODES.items() if isinstance(error, kind) and not error.run_id), FAILED)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it once more as it exits.
        code = CLOSED_PIPE
    sys.exit(code or 0)


async def _until_stopped(command: Coroutine[Any, Any, int | None]) -> int | None:
    """Turn a signal into a cancellation, so that what the command started is stopped with it."""
    loop, task = asyncio.get_running_loop(), asyncio.create_task(command)
    received, deaf_until = 0, 0.0

    def stop(number: int, _: object) -> None:
        nonlocal received, deaf_until
        if time.monotonic() < deaf_until:  # An impatient second Ctrl-C must not cut the tidying short.
            return
        if received and not task.cancelling():  # The loop is held by the user's own code.
            raise KeyboardInterrupt
        received, deaf_until = number, time.monotonic() + 2
        loop.call_soon_threadsafe(task.cancel)

    for number in _STOPS:
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, stop)
    try:
        return await task
    except asyncio.CancelledError:
        if not received:
            raise
        return 128 + received
