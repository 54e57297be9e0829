"""What an engine was told, checked and in one form."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from temporalio.client import Client
from temporalio.converter import PayloadCodec

from bide.agents.agent import Agent

EMBEDDED_TIMING: dict[str, Any] = {"heartbeat_timeout": 5, "stream_interval": 0.05, "start_timeout": 60}
"""On one machine there is no network to allow for, and nobody bills a heartbeat."""


@dataclass(frozen=True)
class Embedded:
    home: str | Path | None = None
    port: int | None = None
    ui_port: int | None = None


@dataclass(frozen=True, repr=False)  # A store's URL may hold a password.
class Settings:
    agents: dict[str, Agent[Any]]
    """By name, subagents included."""
    address: str | None
    client: Client | None
    store: str | None
    task_queue: str
    deps: Any
    logger: Any
    codec: PayloadCodec | None
    heartbeat_timeout: float
    stream_interval: float
    start_timeout: float
    drain: float | None
    embedded: Embedded | None = None
