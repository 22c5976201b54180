"""The command line."""

from pmjax.cli.entry_point import main

__all__ = ["main"]
