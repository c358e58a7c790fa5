"""From a launcher's arguments to the words of the commands that it runs."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from farside.core.config.worker_options import LAUNCH_OPTIONS, PathOrName
from farside.core.errors import InvalidArgumentError

_LAUNCHED_WORKER = ("-m", "farside_server", "worker", "--launched", "--drain-timeout", "1.0", "--log-level", "warning")


def worker_arguments(
    options: Mapping[str, Any], flags: str | Iterable[PathOrName], *, listen: str | None, interface: str | None = None
) -> list[str]:
    """What follows `python` on a launched worker's command line. `interface` replaces the host in `listen`.

    An option that is not asked for adds no word, so that a worker of an older release, which lacks its flag, starts.
    """
    arguments = list(_LAUNCHED_WORKER)
    for flag, value in (("--listen", listen), ("--interface", interface)):
        if value is not None:
            arguments += [flag, str(value)]
    try:
        for name, option in LAUNCH_OPTIONS.items():
            if options.get(name) is not None:
                arguments += option.spell(options[name])
    except ValueError as error:
        raise InvalidArgumentError(str(error)) from None
    return arguments + split_words(flags, "flags")


def _words(given: PathOrName | Iterable[PathOrName], name: str) -> list[str]:
    """Part of a command line, given as one word or as a list of them."""
    found: list[Any] = list(given) if isinstance(given, Iterable) and not isinstance(given, str | Mapping) else [given]
    if not all(isinstance(word, str | os.PathLike) for word in found):
        raise InvalidArgumentError(f"{name} is {given!r:.80}; give a list of strings")
    return [os.fspath(word) for word in found]


def split_words(given: str | Iterable[PathOrName], name: str) -> list[str]:
    """Options for a command, given as a list or as a string to split as a shell would."""
    try:
        return shlex.split(given) if isinstance(given, str) else _words(given, name)
    except ValueError as error:
        raise InvalidArgumentError(f"{name} is {given!r:.80}; give a list of strings") from error


def interpreter(python: PathOrName | Iterable[PathOrName]) -> list[str]:
    """The command that runs Python: a path, or a list such as `["apptainer", "exec", "image.sif", "python"]`."""
    command = _words(python, "python")
    if not command or not command[0]:
        raise InvalidArgumentError("python is empty; give the path of an interpreter that has Farside")
    return command
