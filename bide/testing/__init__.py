"""Test agents with no key and no network. Runs go through the real loop, on a real embedded server."""

from bide.testing.deadlines import expire
from bide.testing.scripted import ScriptedModel, calls, says

__all__ = ["ScriptedModel", "calls", "expire", "says"]
