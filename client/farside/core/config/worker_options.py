"""The one list of a worker's options.

An entry gives a keyword's name and type, for type checkers, and an `Option` with the rest. From it come a flag of
`farside worker` and a checked keyword of `Server`. An entry of `LaunchOptions` is also a keyword of every launcher and
a flag of `farside up`. To add an option, write its entry and the field of the worker's `Config` that receives it.

The command line reads this list before it sizes the BLAS pool, so nothing here may import NumPy. `core.errors` does, so
a bad value raises a plain ValueError here, and the caller gives it its proper class.
"""

import dataclasses
import functools
import inspect
import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, ParamSpec, TypedDict, get_args, get_type_hints

PathOrName = str | os.PathLike[str]

MAX_DEVICES = 1024
OFF = "off"
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]*)?(?:e\+?[0-9]{1,2})?) *(?:([kmgt])(i?))?b?")
_P = ParamSpec("_P")


@dataclass(frozen=True, kw_only=True)
class Option:
    """An option that takes any word. Each subclass is another kind of value."""

    help: str
    metavar: str | None = None
    default: Any = None  # what a worker uses if it is given no value; None leaves that to the code that reads it
    flag: str = ""  # by default the name, with dashes
    name: str = ""  # this and `annotation` are filled in from the entry
    annotation: Any = None

    unset: ClassVar[Any] = None  # the keyword's default in a signature

    def check(self, value: Any) -> Any:
        """A keyword's value or a flag's word, never None, in the form that a worker keeps."""
        return value

    def spell(self, value: Any) -> list[str]:
        """The words that give a value other than None to `farside worker`, which is left to judge it."""
        return [self.flag, str(value)]


@dataclass(frozen=True, kw_only=True)
class Number(Option):
    """A whole number from `least` to `most`."""

    metavar: str | None = "N"
    least: int = 1
    most: int = 1 << 62
    most_as_flag: int | None = None  # a tighter bound, for the command line only

    def check(self, value: Any) -> int:
        try:
            if self.least <= operator.index(value) <= self.most:
                return operator.index(value)
        except TypeError:
            pass
        raise ValueError(f"{self.name} is a whole number from {self.least} to {self.most:,}, not {value!r}")


class Size(Number):
    """Bytes, as a number or like `512MiB` or `2GB`. As in Kubernetes, `G` is a power of 1000 and `Gi` of 1024."""

    def check(self, value: Any) -> int:
        return super().check(self._bytes_in(value) if isinstance(value, str) else value)

    @staticmethod
    def _bytes_in(text: str) -> int:
        if match := _SIZE.fullmatch(text.strip().lower().replace("_", "")):
            from decimal import Decimal

            number, prefix, binary = match.groups()
            size = int(Decimal(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))
            if size > 0:
                return size
        raise ValueError(f"{text!r} is not a size; write a positive number of bytes, or one like 512MiB or 2GB")


@dataclass(frozen=True, kw_only=True)
class Choice(Option):
    """One of a few words."""

    choices: tuple[str, ...]

    def check(self, value: Any) -> Any:
        if value not in self.choices:
            raise ValueError(f"{self.name} is {' or '.join(map(repr, self.choices))}, not {value!r}")
        return value


class PortOrOff(Option):
    """A port, of which 0 is any free one, or the word for none."""

    def check(self, value: Any) -> int | str:
        word = str(value).strip().lower()
        if word == OFF:
            return OFF
        if re.fullmatch("[0-9]{1,5}", word) and int(word) <= 65535:
            return int(word)
        raise ValueError(f"{value!r:.80} is not a data port; write a port up to 65535, 0 for any free one, or {OFF}")


class Switch(Option):
    """A flag with no value, which is off unless it is given."""

    unset = False

    def check(self, value: Any) -> bool:
        return bool(value)

    def spell(self, value: Any) -> list[str]:
        return [self.flag] if value else []


class Location(Option):
    """A path or a URL, as the worker sees it."""

    def spell(self, value: Any) -> list[str]:
        return super().spell(os.fspath(value))


class Plugins(Location):
    """One module or file, or several. The flag is repeated for each."""

    unset = ()

    def check(self, value: Any) -> tuple[Any, ...]:
        return (value,) if isinstance(value, str | os.PathLike) else tuple(value)

    def spell(self, value: Any) -> list[str]:
        words = []
        for plugin in self.check(value):
            if not isinstance(plugin, str | os.PathLike):
                raise ValueError(f"the plug-in {plugin!r:.80} is neither a module's name nor a file's path")
            words += super().spell(plugin)
        return words


class LaunchOptions(TypedDict, total=False):
    """The options that launchers pass on to each of their workers."""

    devices: Annotated[
        int | None, Number(most=MAX_DEVICES, default=1, help="CPU devices to serve. By default the ServerDef's, or 1.")
    ]
    threads: Annotated[
        int | None, Number(most_as_flag=1024, help="Threads for large ops, and in the BLAS pool of the process.")
    ]
    memory_limit: Annotated[
        int | str | None,
        Size(metavar="SIZE", help="Memory for tensors: bytes, 512MiB, 2GB. By default 3/4 of the machine or cgroup."),
    ]
    gpu_memory_limit: Annotated[
        int | str | None, Size(metavar="SIZE", help="Memory for tensors on each GPU. By default 9/10 of what it has.")
    ]
    max_clients: Annotated[int | None, Number(most=100_000, default=256, help="Clients served at a time.")]
    plugins: Annotated[
        PathOrName | Iterable[PathOrName],
        Plugins(flag="--plugin", metavar="MODULE_OR_FILE", help="Modules, files or entry points with custom ops."),
    ]
    data_dir: Annotated[
        PathOrName | None, Location(metavar="DIR_OR_URL", help="The folder or URL that clients may read and write.")
    ]
    backend: Annotated[
        str | None,
        Choice(choices=("numpy", "torch"), help="What computes. By default numpy on CPUs and torch on GPUs."),
    ]
    allow_code: Annotated[bool, Switch(help="Run the Python functions that clients send. The token is then a login.")]


class WorkerOptions(LaunchOptions, total=False):
    """Every option. Launchers leave these out: they always make a token, and their workers may share a host's ports."""

    insecure: Annotated[bool, Switch(help="Listen beyond loopback with no token.")]
    metrics_port: Annotated[
        int | None,
        Number(least=0, most=65535, metavar="PORT", help="Serve Prometheus metrics over HTTP, no token. 0 picks one."),
    ]
    data_port: Annotated[
        int | str | None,
        PortOrOff(metavar="PORT|off", help="For tensors and ops on plain TCP. By default FARSIDE_DATA_PORT, or any."),
    ]


def _read(entries: type) -> dict[str, Option]:
    options = {}
    for name, hint in get_type_hints(entries, include_extras=True).items():
        annotation, option = get_args(hint)
        flag = option.flag or "--" + name.replace("_", "-")
        options[name] = dataclasses.replace(option, name=name, flag=flag, annotation=annotation)
    return options


LAUNCH_OPTIONS = _read(LaunchOptions)
WORKER_OPTIONS = _read(WorkerOptions)


def takes(options: Mapping[str, Option], **defaults: Any) -> Callable[[Callable[_P, None]], Callable[_P, None]]:
    """Have a constructor's `**options` act as written-out keywords: `help` shows each, and any other is a TypeError."""

    def decorate(init: Callable[_P, None]) -> Callable[_P, None]:
        written = inspect.signature(init)
        parameters = [parameter for parameter in written.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
        parameters += [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=defaults.get(name, option.unset),
                annotation=option.annotation,
            )
            for name, option in options.items()
        ]
        signature = written.replace(parameters=parameters)

        @functools.wraps(init)
        def checked(*arguments: _P.args, **keywords: _P.kwargs) -> None:
            for name in keywords:
                if name not in signature.parameters:
                    raise TypeError(f"{init.__qualname__}() got an unexpected keyword argument {name!r}")
            init(*arguments, **keywords)

        checked.__signature__ = signature  # type: ignore[attr-defined]
        checked.__doc__ = "\n    ".join(["Worker options:", *(f"{name}: {o.help}" for name, o in options.items())])
        return checked

    return decorate
