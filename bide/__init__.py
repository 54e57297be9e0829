"""Durable LLM agents on Temporal."""
