"""Durable LLM agents on Temporal."""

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
