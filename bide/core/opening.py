"""What a start request means: a fresh turn, a rebuilt pause, or the same run going on."""

import json
from typing import Any

from bide.core.data import digest, dump
from bide.core.errors import ConfigurationError
from bide.core.interrupts import Interrupt
from bide.core.messages import Reply, UserMessage, text_of
from bide.core.protocol import Resumed, Start
from bide.core.step import Step
from bide.core.transcript import Entry


def past_entries(start: Start, defaults: dict[str, dict[str, Any]] | None = None) -> list[Entry]:
    """The caller's prompts as a transcript in which only the active turn has calls without a result."""
    entries: list[Entry] = []
    step = Step()

    def add(*more: Entry) -> None:
        for entry in more:
            step.apply(entry)
            entries.append(entry)

    for place, prompt in enumerate(start.prompts or ()):
        if not text_of(prompt.content).strip():
            raise ConfigurationError(f"prompts[{place}] has no content. Give it the user's message, or leave it out.")
        for entry in prompt.entries():
            if isinstance(entry, Reply | UserMessage):
                add(*step.abandon(defaults or {}))
            add(entry)
    if start.message:
        add(*step.abandon(defaults or {}))
    return entries


def rebuilt_interrupts(start: Start) -> list[Interrupt]:
    """The interrupts that were open in the run that `start` is rebuilt from, if it is."""
    if start.message or not start.prompts:
        return []
    interrupts = []
    for call in Step.after(start.prompts[-1].output).open.values():
        if not (call.pause and call.waiting):
            raise ConfigurationError(
                f"The last prompt cannot be rebuilt: its call to {call.state.call.name!r} has no result and no "
                "interrupt of its own, as when a subagent is the one that asks. Answer the original run, or pass a "
                "new message to go on without that call."
            )
        interrupts.append(call.pause.interrupt)
    return interrupts


def request_digest(start: Start) -> str:
    """The same for two starts that ask for the same run."""
    if start.request:
        return start.request
    fields = json.loads(dump(start))
    for prompt in fields.get("prompts", ()):  # These two are made up anew when the caller leaves them out.
        del prompt["id"], prompt["timestamp"]
    return digest({name: value for name, value in fields.items() if name not in ("trace", "earlier", "stream", "v")})


def continuation(start: Start, execution: str, resumed: Resumed | None) -> Start:
    """The input of the execution that follows `execution`. Without `resumed`, it begins from the top."""
    update = {"earlier": [*(start.earlier or ()), execution], "request": request_digest(start), "resumed": resumed}
    return start.model_copy(update=update | ({"message": None, "prompts": None, "sent": None} if resumed else {}))
