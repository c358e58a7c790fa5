"""Setting context variables for a block, in a way that Ctrl-C cannot leave half done."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import partial
from typing import Any


def _setter(variables: Iterable[ContextVar[Any]], values: Iterable[Any]) -> Callable[..., Any]:
    """A callable with no Python in it that sets the variables, ignores its arguments and gives a false value.

    `str.format` is the one built-in that ignores arguments. Looking up its field does the work, and it gives "".
    """
    return partial("{0[0]!s:.0}".format, defaultdict(partial(deque, map(ContextVar.set, variables, values), 0)))


class assigned:
    """For one `with` statement, straight away.

    An interrupt can land on entering an `__exit__` that is written in Python, before its first line, and the variables
    would then keep the block's values for good. So here both methods are slots that hold built-in callables.
    """

    __slots__ = ("__enter__", "__exit__")

    __enter__: Callable[..., object]
    __exit__: Callable[..., None]

    def __init__(self, values: dict[ContextVar[Any], Any]) -> None:
        self.__enter__ = _setter(values, values.values())
        self.__exit__ = _setter(values, [variable.get() for variable in values])
