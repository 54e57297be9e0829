"""Keep a query from changing how a run's history is replayed.

A worker that lacks a run replays it to answer a query, with any events that no workflow task has taken up yet, and
keeps that copy. Its next task would then take those events and the newer ones in two batches, where every replay takes
them in one, and so issue commands in an order that no replay repeats. That task fails instead, and its retry replays.
"""

from temporalio.bridge.proto.workflow_activation import WorkflowActivation
from temporalio.bridge.proto.workflow_completion import WorkflowActivationCompletion
from temporalio.worker import UnsandboxedWorkflowRunner, WorkflowInstance, WorkflowInstanceDetails


class Runner(UnsandboxedWorkflowRunner):
    def create_instance(self, det: WorkflowInstanceDetails) -> WorkflowInstance:
        instance = super().create_instance(det)
        activate, length, size = instance.activate, 0, 0
        untaken = ran_ahead = False

        def guarded(act: WorkflowActivation) -> WorkflowActivationCompletion:
            nonlocal length, size, untaken, ran_ahead
            if act.jobs[0].HasField("query_workflow"):
                ran_ahead = untaken
            elif ran_ahead and not act.jobs[0].HasField("remove_from_cache"):
                raise RuntimeError("A query ran ahead of this run's workflow task. The task's retry mends that.")
            elif act.history_length > length:
                untaken = act.history_size_bytes == size  # Only the start of a workflow task tells the size.
                length, size = act.history_length, act.history_size_bytes
            return activate(act)

        instance.activate = guarded  # type: ignore[method-assign]
        return instance
