"""The `bide` command."""

from bide.cli.commands import main

__all__ = ["main"]
