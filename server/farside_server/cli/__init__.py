"""The `farside` command."""

from farside_server.cli.commands import main

__all__ = ["main"]
