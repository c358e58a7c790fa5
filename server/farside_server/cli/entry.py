"""Runs the command line, and turns a failure into one line and an exit status."""

from __future__ import annotations

import importlib
import logging
import sys
from typing import NoReturn

import click


def main() -> None:
    """Run the command line. A user's mistake is one line on standard error: status 2 for bad input, else 1."""
    if len(sys.argv) == 1:
        sys.argv.append("--help")
    try:
        importlib.import_module("farside")
    except ImportError as error:  # it refuses this Python
        _fail(str(error), 1)
    from farside_server.cli.commands import farside

    try:
        sys.exit(farside.main(prog_name="farside", standalone_mode=False))
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except click.Abort:
        sys.exit(130)
    except Exception as error:
        from farside.core.errors import FarsideError, InvalidArgumentError, NotFoundError

        if not isinstance(error, FarsideError):
            raise
        logging.getLogger("farside.worker").debug("the error in full:", exc_info=True)
        _fail(str(error), 2 if isinstance(error, InvalidArgumentError | NotFoundError) else 1)


def _fail(message: str, status: int) -> NoReturn:
    click.echo(f"farside: error: {' '.join(message.splitlines())}", err=True)
    sys.exit(status)
