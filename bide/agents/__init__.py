"""What users declare: agents, tools, toolkits, output types and middleware."""
