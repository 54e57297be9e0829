"""Durable LLM agents on Temporal."""

from importlib import import_module
from typing import TYPE_CHECKING

# For type checkers. At run time a name is imported on first use, so that `bide --help` loads none of them.
if TYPE_CHECKING:
    from bide.agents.agent import Agent
    from bide.agents.context import ToolContext, ToolInterrupt
    from bide.agents.middleware import ModelCall, ToolUse
    from bide.agents.toolkits import Toolkit
    from bide.agents.tools import tool
    from bide.client.engine import Engine
    from bide.client.run import Run
    from bide.core.errors import (
        BideError,
        ConfigurationError,
        InterruptNotPendingError,
        InvalidAnswerError,
        LimitExceededError,
        OutputParseError,
        OutputValidationError,
        ProviderError,
        RunCancelledError,
        RunConflictError,
        RunNotFoundError,
        RunSuspendedError,
        SessionBusyError,
        ToolError,
        UnavailableError,
    )
    from bide.core.events import Event
    from bide.core.interrupts import Interrupt
    from bide.core.messages import File, Image, Reply
    from bide.core.results import RunResult
    from bide.core.transcript import Prompt

__all__ = [
    "Agent",
    "BideError",
    "ConfigurationError",
    "Engine",
    "Event",
    "File",
    "Image",
    "Interrupt",
    "InterruptNotPendingError",
    "InvalidAnswerError",
    "LimitExceededError",
    "ModelCall",
    "OutputParseError",
    "OutputValidationError",
    "Prompt",
    "ProviderError",
    "Reply",
    "Run",
    "RunCancelledError",
    "RunConflictError",
    "RunNotFoundError",
    "RunResult",
    "RunSuspendedError",
    "SessionBusyError",
    "ToolContext",
    "ToolError",
    "ToolInterrupt",
    "ToolUse",
    "Toolkit",
    "UnavailableError",
    "tool",
]

_HOMES = {
    "agents.agent": ["Agent"],
    "agents.context": ["ToolContext", "ToolInterrupt"],
    "agents.middleware": ["ModelCall", "ToolUse"],
    "agents.toolkits": ["Toolkit"],
    "agents.tools": ["tool"],
    "client.engine": ["Engine"],
    "client.run": ["Run"],
    "core.errors": [name for name in __all__ if name.endswith("Error")],
    "core.events": ["Event"],
    "core.interrupts": ["Interrupt"],
    "core.messages": ["File", "Image", "Reply"],
    "core.results": ["RunResult"],
    "core.transcript": ["Prompt"],
}

if not TYPE_CHECKING:

    def __getattr__(name):
        for module, names in _HOMES.items():
            if name in names:
                return globals().setdefault(name, getattr(import_module(f"bide.{module}"), name))
        raise AttributeError(f"module 'bide' has no attribute {name!r}")

    def __dir__():
        return __all__
