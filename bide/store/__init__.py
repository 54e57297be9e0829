"""What outlives a process: sessions, large values, and the record that Temporal keeps of a run."""
