"""Lets pickles load that name a class by a module which no longer exists.

Importing such a name gives a module that holds only the classes of the one that replaced it. Nothing is imported or put
in `sys.modules` until then, and the module has no hooks, so code that walks `sys.modules` sets nothing off.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

# The module that a release's pickles name, and the one that has its classes. A row stays for good.
MOVED = {
    "farside.core.server_def": "farside.core.config.server_def",
    "farside.runtime.incident": "farside.runtime.execution.errors",
    "farside.runtime.insight_queries": "farside.runtime.workers.insight",
}


class _Importer:
    """The finder and the loader of the modules in `MOVED`."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        # The stubs want an importlib.abc.Loader, and importing that takes longer than all of `import farside`.
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Ask for an ordinary module."""

    def exec_module(self, module: ModuleType) -> None:
        members = vars(importlib.import_module(MOVED[module.__name__]))
        vars(module).update({name: value for name, value in members.items() if isinstance(value, type)})


def install() -> None:
    """Go last among the finders, so that only an import that would otherwise fail comes here."""
    sys.meta_path.append(_Importer())
