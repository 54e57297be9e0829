"""The run loop. It is deterministic and runs no user code."""
