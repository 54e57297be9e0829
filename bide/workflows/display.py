"""What the Temporal UI shows of a run: who wants what, and the signal that would answer."""

import json
import shlex
from collections.abc import Sequence

from bide.core.data import clip
from bide.core.interrupts import Interrupt
from bide.core.markdown import plain

_SHOWN = 5


def waiting(interrupts: Sequence[Interrupt]) -> list[dict[str, str]]:
    """For the memo, which the UI shows even while no worker is up."""
    return [
        {
            "agent": each.agent,
            "wants": f"{each.tool}({_arguments(each)})",
            "reason": clip(each.reason, 300),
            "resume": _command(each, "resume"),
            "reject": _command(each, "reject"),
        }
        for each in interrupts[:_SHOWN]
    ]


def details(agent: str, interrupts: Sequence[Interrupt]) -> str:
    if not interrupts:
        return f"Agent **{plain(agent)}** is running."
    parts = [
        f"Agent **{plain(each.agent)}** wants to call **{plain(each.tool)}** with {plain(_arguments(each), 300)}\n\n"
        f"It asks: {plain(each.reason, 300)}\n\n"
        "To answer, send the signal `resume` or `reject`:\n\n"
        f"    {_command(each, 'resume')}"
        for each in interrupts[:_SHOWN]
    ]
    if len(interrupts) > _SHOWN:
        parts.append(f"And {len(interrupts) - _SHOWN} more: `bide pending` lists them all.")
    return "\n\n---\n\n".join(parts)


def _arguments(interrupt: Interrupt) -> str:
    pairs = (f"{name}={clip(repr(value), 100)}" for name, value in list(interrupt.arguments.items())[:20])
    return clip(", ".join(pairs), 300)


def _command(interrupt: Interrupt, signal: str) -> str:
    payload = {"interrupt_id": interrupt.id}
    if interrupt.answer_schema and signal == "resume":
        payload["value"] = "YOUR ANSWER"
    run_id = interrupt.run_id if interrupt.run_id.isprintable() else "RUN_ID"
    return shlex.join(["temporal", "workflow", "signal", "-w", run_id, "--name", signal, "-i", json.dumps(payload)])
