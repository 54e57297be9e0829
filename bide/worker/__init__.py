"""Worker assembly, the Temporal plugin and the embedded server."""
