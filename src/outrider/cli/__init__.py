"""The command line."""

from outrider.cli.commands import main

__all__ = ["main"]
