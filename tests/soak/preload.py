"""What every worker would otherwise import for itself, after each fault."""

import anthropic.resources.messages
import jsonschema
import openai.resources.chat
import openai.resources.responses
import psycopg

import bide.worker.thread
import tests.soak.worker

__all__ = ["anthropic", "bide", "jsonschema", "openai", "psycopg", "tests"]
