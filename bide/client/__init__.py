"""Engine and Run: how backend code starts, reads and answers runs."""
