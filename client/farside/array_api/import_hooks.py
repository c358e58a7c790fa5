"""Adapting another library's module once the program has imported it, without being the one to import it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_HOOKS: dict[str, Callable[[Any], None]] = {}


class _Watcher:
    """A finder that leaves the finding to the others, and calls a module's hook as soon as the module has run."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _HOOKS:
            return None
        others = [finder for finder in sys.meta_path if type(finder).__module__ != __name__]
        spec = next(filter(None, (f.find_spec(name, path, target) for f in others if hasattr(f, "find_spec"))), None)
        loader: Any = spec and spec.loader
        if getattr(loader, "name", None) == name:  # so it loads no other module
            run = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                run(module)
                _HOOKS[name](module)

            loader.exec_module = exec_module
        return spec


def when_imported(name: str, hook: Callable[[Any], None]) -> None:
    if not _HOOKS:
        sys.meta_path.insert(0, _Watcher())
    _HOOKS[name] = hook
    if name in sys.modules:
        hook(sys.modules[name])
