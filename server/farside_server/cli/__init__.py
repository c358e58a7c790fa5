"""The `farside` command."""

from farside_server.cli.entry import main

__all__ = ["main"]
