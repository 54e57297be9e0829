"""Pass an interrupt's deadline without waiting for it."""

from bide.client import answering
from bide.client.engine import Engine
from bide.core.errors import InvalidAnswerError
from bide.core.interrupts import Interrupt
from bide.history.reader import History


async def expire(engine: Engine, interrupt: Interrupt) -> None:
    """End the interrupt as its deadline would."""
    if interrupt.expires_at is None:
        raise InvalidAnswerError(f"Interrupt {interrupt.id!r} has no deadline to pass. Give it one with timeout=.")
    await answering.answer(History(engine.client, interrupt.run_id), "expire", interrupt.id)
