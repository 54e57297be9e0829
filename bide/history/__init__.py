"""Read what Temporal has recorded of a run. None of this needs a worker."""
