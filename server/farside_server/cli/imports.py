"""Importing a library without those of its own imports that a worker never uses."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any


class _StandIn(ModuleType):
    """Imports the module of its name when something is asked of it."""

    def __getattr__(self, name: str) -> Any:
        self._withdraw()
        return getattr(importlib.import_module(self.__name__), name)

    def _withdraw(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]


@contextlib.contextmanager
def deferred(*names: str) -> Iterator[None]:
    """Code that imports these modules inside the block gets stand-ins. Any later import gets the real ones."""
    stand_ins = {name: _StandIn(name) for name in names if name not in sys.modules}
    sys.modules.update(stand_ins)
    try:
        yield
    finally:
        for stand_in in stand_ins.values():
            stand_in._withdraw()
