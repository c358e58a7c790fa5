"""Setting context variables for a block, in a way that Ctrl-C cannot leave half done."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

# The one built-in that ignores surplus arguments, as an `__exit__` has to. It looks up `first[0]`, and gives "".
_LOOK_UP = "{0[0].maxlen!s:.0}".format


class assigned:
    """For one `with` statement, straight away.

    An interrupt can land on entering an `__exit__` that is written in Python, before its first line, and the variables
    would then keep the block's values for good. So here both methods are slots that hold built-in callables.
    """

    __slots__ = ("__enter__", "__exit__")

    __enter__: Callable[..., object]
    __exit__: Callable[..., Any]

    def __init__(self, values: dict[ContextVar[Any], Any]) -> None:
        before = [variable.get() for variable in values]
        self.__enter__ = partial(deque, map(ContextVar.set, values, values.values()), 0)
        restore: Callable[[], object] = partial(deque, map(ContextVar.set, values, before), 0)
        self.__exit__ = partial(_LOOK_UP, defaultdict(restore))  # the look-up misses, and so calls `restore`
