"""Model calls and tool calls: the only place where user code runs."""
