"""Finding and loading plug-ins: the modules that add ops to the table."""

from __future__ import annotations

import hashlib
import importlib
import importlib.machinery
import importlib.util
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from farside.core.errors import DTypeError, FailedPreconditionError, FarsideError, InvalidArgumentError, NotFoundError
from farside.ops.plugin_kernels import PluginOp
from farside.ops.table import OPS, Rule, define

__all__ = ["load_library", "register_op"]

API_VERSION = 1
ENTRY_POINT_GROUP = "farside.plugins"
_DECLARATION = "FARSIDE_PLUGIN_API"

_log = logging.getLogger("farside.plugins")
_loading = threading.RLock()
_homes: dict[str, str] = {}  # the name of the module that registered each op
_KernelT = TypeVar("_KernelT", bound=Callable[..., Any])


def register_op(name: str, *, infer: Rule) -> Callable[[_KernelT], _KernelT]:
    """Make the decorated function the kernel of a new op, which `execute(name, ...)` runs.

    The kernel takes read-only NumPy arrays, and attributes by keyword. `infer` takes a `TensorSpec` for each array, and
    the attributes that it names, and gives the spec of the output or a sequence of specs.
    """
    if not isinstance(name, str) or not name.isprintable() or not 0 < len(name) <= 200:
        raise InvalidArgumentError(f"the name of an op is from 1 to 200 printable characters, not {name!r:.80}")
    if not callable(infer):
        raise DTypeError(f"infer is a function from the inputs' specs to the outputs', not {infer!r:.80}", op=name)
    namespace = sys._getframe(1).f_globals
    _check_api(namespace)

    def register(kernel: _KernelT) -> _KernelT:
        op = PluginOp(name, infer, kernel)
        define(name, op.rule(), op.run, specialize=op.specialize, version=_version(namespace))
        _homes[name] = namespace.get("__name__", "")
        return kernel

    return register


def load_library(module_or_path: str | os.PathLike[str] | ModuleType) -> ModuleType:
    """Load a plug-in, given as a file, an entry point's name or a module's, and give its module.

    Loading it again does nothing. If it fails to load, it leaves no op behind.
    """
    if not isinstance(module_or_path, str | os.PathLike | ModuleType):
        raise DTypeError(f"a plug-in is a module, its name or its path, not {module_or_path!r:.80}")
    with _loading:
        ops, modules = set(OPS), set(sys.modules)
        try:
            module = _find(module_or_path)
            _check_api(vars(module))
            _check_is_plugin(module, registered=bool((OPS.keys() - ops) & _homes.keys()))
        except BaseException:
            for name in (OPS.keys() - ops) & _homes.keys():
                del OPS[name]
                if (home := _homes.pop(name)) not in modules:
                    sys.modules.pop(home, None)  # so that it registers the op again at the next try
            raise
        return module


def _title(namespace: Mapping[str, Any]) -> str:
    """A plug-in's name, which is the same whether it was imported, loaded by path or run as a script."""
    if not namespace.get("__file__"):
        return str(namespace.get("__name__", "<unnamed>"))
    file = Path(namespace["__file__"])
    return file.parent.name if file.stem == "__init__" else file.stem


def _version(namespace: Mapping[str, Any]) -> str:
    if "__version__" in namespace:
        return f"{_title(namespace)} {namespace['__version__']}"
    try:
        source = Path(namespace.get("__file__") or "").read_bytes().replace(b"\r\n", b"\n")
    except OSError:
        return f"{_title(namespace)} (no version)"
    return f"{_title(namespace)} (source {hashlib.sha256(source).hexdigest()[:12]})"


def _check_api(namespace: Mapping[str, Any]) -> None:
    declared = namespace.get(_DECLARATION, API_VERSION)
    if type(declared) is not int or declared != API_VERSION:
        raise FailedPreconditionError(
            f"the plug-in {_title(namespace)} was written for plug-in API version {declared!r}, and this Farside has "
            f"version {API_VERSION}; install releases of the two that match"
        ) from None


def _check_is_plugin(module: ModuleType, *, registered: bool) -> None:
    if _DECLARATION in vars(module):
        return
    advice = f"put `{_DECLARATION} = {API_VERSION}` at its top"
    if not registered and not any(f"{home}.".startswith(f"{module.__name__}.") for home in _homes.values()):
        raise InvalidArgumentError(f"the module {module.__name__} is not a plug-in; if it is meant to be one, {advice}")
    _log.warning("the plug-in %s declares no API version, so version 1 is assumed; %s", module.__name__, advice)


def _find(target: str | os.PathLike[str] | ModuleType) -> ModuleType:
    if isinstance(target, ModuleType):
        return target
    text = os.fsdecode(target)
    if not isinstance(target, str) or text.endswith(".py") or os.sep in text:
        return _from_file(text)
    from importlib.metadata import entry_points

    installed = {entry.name: entry.module for entry in entry_points(group=ENTRY_POINT_GROUP)}
    name = installed.get(text, text)
    if name and not name.startswith("."):
        try:
            return importlib.import_module(name)
        except (Exception, SystemExit) as error:
            absent = isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}.")
            if text in installed or not absent:
                raise _import_failure(text, error) from error
    known = ", ".join(sorted(installed)) or "none"
    raise NotFoundError(
        f"there is no module or installed plug-in named {text!r} (installed: {known}); "
        "install it, or give the path of its .py file"
    )


def _from_file(path: str) -> ModuleType:
    file = os.path.abspath(os.path.join(path, "__init__.py") if os.path.isdir(path) else path)
    if not os.path.isfile(file):
        raise NotFoundError(f"there is no plug-in at {path}; give a .py file, or the folder of a package")
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and _is_file(vars(module).get("__file__"), file):
            return module
    name = _module_name(file)
    loader = importlib.machinery.SourceFileLoader(name, file)
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        # Compiled afresh: cached bytecode cannot tell apart two edits of one size within a second.
        exec(loader.source_to_code(loader.get_data(file), file), vars(module))
        _check_api(vars(module))
    except BaseException as error:
        sys.modules.pop(name, None)
        if isinstance(error, KeyboardInterrupt):
            raise
        _check_api(vars(module))
        raise _import_failure(path, error) from error
    return module


def _is_file(candidate: object, file: str) -> bool:
    return (
        isinstance(candidate, str)
        and os.path.basename(candidate) == os.path.basename(file)
        and os.path.realpath(candidate) == os.path.realpath(file)
    )


def _module_name(file: str) -> str:
    """The name that `import` would use, so that it finds this very module, unless that name means another."""
    title = _title({"__file__": file})
    if title.isidentifier() and title not in sys.modules:
        spec = importlib.util.find_spec(title)
        if spec is None or _is_file(spec.origin, file):
            return title
    return f"_farside_plugin_{hashlib.sha256(os.fsencode(file)).hexdigest()[:12]}"


def _import_failure(plugin: str, error: BaseException) -> FarsideError:
    """Raises instead if the plug-in is for another API version, which is then the likely cause."""
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        _check_api(frame.f_globals)
        if frame.f_code.co_name == "<module>" and not place:
            place = f" at {frame.f_code.co_filename}:{line}"
    return FailedPreconditionError(f"the plug-in {plugin} failed to load{place}: {type(error).__name__}: {error}")
