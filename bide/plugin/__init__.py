"""bide inside your own Temporal application: a plugin for its worker, and agents as child workflows."""

from bide.plugin.child import AgentResult, ChildRun, run_agent, start_agent
from bide.plugin.worker import BidePlugin

__all__ = ["AgentResult", "BidePlugin", "ChildRun", "run_agent", "start_agent"]
