"""Click's view of the worker's options, and of the other values that flags take."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import click

from farside.core.config.worker_options import Choice, Number, Option, Plugins, Switch

_Command = TypeVar("_Command", bound=Callable[..., Any])


def seconds(text: str) -> float:
    """A time such as `5` or `0.5s`, cut to a day."""
    if not re.fullmatch(r"[0-9]*\.?[0-9]+s?", text := str(text).strip()):
        raise click.BadParameter(f"{text!r} is not a time; write a number of seconds, such as 5")
    return min(float(text.removesuffix("s")), 86400.0)


def flags_for(options: Mapping[str, Option]) -> Callable[[_Command], _Command]:
    """Give a command a flag for each option. One that is left out arrives as the option's `unset`."""

    def decorate(command: _Command) -> _Command:
        for option in reversed(list(options.values())):
            settings = {"metavar": option.metavar, "help": option.help, **_settings(option)}
            command = click.option(option.flag, option.name, **settings)(command)
        return command

    return decorate


def _settings(option: Option) -> dict[str, Any]:
    match option:
        case Switch():
            return {"is_flag": True}
        case Plugins():
            return {"multiple": True, "help": f"{option.help} May be repeated."}
        case Choice():
            return {"type": click.Choice(option.choices)}
        case Number() if type(option) is Number:  # a subclass takes other words too
            return {"type": click.IntRange(option.least, option.most_as_flag or option.most)}
    return {"callback": functools.partial(_check, option)}


def _check(option: Option, context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    try:
        return None if text is None else option.check(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
