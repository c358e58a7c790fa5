"""Which modules are the user's own, and how to pickle by value what cloudpickle would pickle by name."""

from __future__ import annotations

import functools
import importlib.metadata
import os
from collections.abc import Callable
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NoReturn

_STANDARD = os.path.dirname(os.__file__)
_OURS = ("farside", "farside_server", "farside_protos")
_OF_IMPORTING = ("__builtins__", "__loader__", "__path__", "__spec__")
_CACHED = type(functools.cache(int))


@functools.lru_cache(maxsize=4096)
def _is_installed(package: str, file: str) -> bool:
    path = Path(file)
    if package in _OURS or path.is_relative_to(_STANDARD) or {"site-packages", "dist-packages"} & set(path.parts):
        return True
    if path.suffix != ".py":
        return True  # Compiled code cannot travel.
    return any(
        path.is_relative_to(str(found.locate_file(""))) or '"editable"' in (found.read_text("direct_url.json") or "")
        for found in importlib.metadata.distributions(name=package)
    )


def travels(module: Any) -> bool:
    """Whether it is a module that a worker may lack, or have an older form of."""
    if not isinstance(module, ModuleType):
        return False
    names = vars(module)
    file = names.get("__file__") or next((f"{folder}/__init__.py" for folder in names.get("__path__") or ()), None)
    return isinstance(file, str) and not _is_installed(str(names.get("__name__")).partition(".")[0], file)


def reduce_module(module: ModuleType, can_pickle: Callable[[Any], bool]) -> tuple[Any, ...]:
    """What cannot be pickled is left out, since the function may have no use for it."""
    names = {name: value for name, value in vars(module).items() if name not in _OF_IMPORTING}
    kept = {name: value for name, value in names.items() if can_pickle(value)}
    if len(kept) < len(names):
        kept.setdefault(
            "__getattr__", functools.partial(_left_out, module.__name__, sorted(names.keys() - kept.keys()))
        )
    return ModuleType, (module.__name__,), kept


def _left_out(module: str, names: list[str], name: str) -> NoReturn:
    why = ", which could not be pickled; make it inside the function instead" * (name in names)
    raise AttributeError(f"module {module!r} has no attribute {name!r}{why}")


def reduce_decorated(value: Any, is_own: Callable[[Any], bool]) -> Any:
    """For what the decorators of `functools` give. NotImplemented for anything else."""
    if type(value) is _CACHED and is_own(value):
        return _cached, (value.__wrapped__, value.cache_parameters())
    if type(value) is functools.cached_property:
        return functools.cached_property, (value.func,), {"attrname": value.attrname}
    if type(value) is FunctionType and {"registry", "dispatch"} <= vars(value).keys() and is_own(value):
        return _dispatching, (dict(vars(value)["registry"]),)
    return NotImplemented


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _dispatching(registry: dict[type, Any]) -> Any:
    function = functools.singledispatch(registry[object])
    for kind, own in registry.items():
        function.register(kind, own)
    return function
