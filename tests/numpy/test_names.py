"""`farside.numpy` has NumPy's names and signatures, and a case for each function."""

import inspect

import numpy as np
import pytest
from support.numpy_cases import CASES

import farside.numpy as fnp

MODULES = {"": (np, fnp), "linalg.": (np.linalg, fnp.linalg), "fft.": (np.fft, fnp.fft)}
WITH_FILES = {"load", "save", "savetxt", "savez", "savez_compressed", "fromfile", ".tofile", ".dump"}
RAW_MEMORY = {"ctypes", "data", "getfield", "setfield", "setflags"}
ATTRIBUTES = [name for name in dir(np.ndarray) if not name.startswith("_") and name not in RAW_MEMORY]


def own_functions():
    for prefix, (real, ours) in MODULES.items():
        for name in set(real.__all__) - fnp._EXCLUDED.keys() - {"random"}:
            mine, theirs = getattr(ours, name), getattr(real, name)
            if mine is not theirs and not inspect.ismodule(mine) and not name.startswith("_"):
                yield prefix + name, mine, theirs


@pytest.mark.parametrize("prefix", MODULES)
def test_every_name_is_present_or_excluded(prefix):
    real, ours = MODULES[prefix]
    assert not set(real.__all__) - set(ours.__all__) - fnp._EXCLUDED.keys()
    assert not [name for name in set(ours.__all__) - {"random"} if not hasattr(ours, name)]


def test_an_exclusion_says_why():
    assert len(fnp._EXCLUDED) < 25
    for name, reason in fnp._EXCLUDED.items():
        with pytest.raises(AttributeError, match=f"{name}: it is for {reason}"):
            getattr(fnp, name)
    for name in RAW_MEMORY:
        with pytest.raises(AttributeError, match="no raw memory"):
            getattr(fnp.zeros(1), name)


def test_everything_has_a_case():
    tested = {getattr(np, name, None) for name in CASES}
    untested = {name for name, _, theirs in own_functions() if not CASES.get(name) and theirs not in tested}
    untested |= {f".{name}" for name in ATTRIBUTES if not CASES.get(f".{name}")}
    assert untested - WITH_FILES == {"flatiter", "ndarray", "ufunc"}


def differences(mine, theirs):
    try:
        wanted = inspect.signature(theirs).parameters
    except ValueError:  # Before 2.4, NumPy has none for what is written in C.
        return []
    found = inspect.signature(mine).parameters
    shared = [own for name, own in found.items() if name in wanted or own.kind != own.KEYWORD_ONLY]
    if [own.name for own in shared] != list(wanted):
        return [(list(found), list(wanted))]
    return [
        (str(own), str(right), own.kind.name, right.kind.name)
        for own, right in zip(shared, wanted.values(), strict=True)
        if own.kind != right.kind
        or (own.default is own.empty if right.default is np._NoValue else own.default != right.default)
    ]


def test_signatures_are_numpys():
    pairs = [own for own in own_functions() if callable(own[2]) and not isinstance(own[2], np.ufunc | type)]
    found = {name: found for name, *both in pairs if (found := differences(*both))}
    assert found.keys() == {"arange"}, found  # whose first argument NumPy calls start_or_stop, and takes as start=


def test_methods_take_numpys_arguments_in_its_order():
    def positional(method):
        parameters = list(inspect.signature(method).parameters.values())[1:]
        return [own.name for own in parameters if own.kind <= own.POSITIONAL_OR_KEYWORD]

    pairs = [(getattr(fnp.ndarray, name), getattr(np.ndarray, name)) for name in ATTRIBUTES]
    pairs += [(getattr(fnp.ufunc, name), getattr(np.ufunc, name)) for name in ("reduce", "accumulate", "reduceat")]
    found = {theirs.__name__: (positional(mine), positional(theirs)) for mine, theirs in pairs if callable(theirs)}
    del found["choose"], found["dot"]  # NumPy's take *choices and b=, whatever their signatures say.
    assert not {name: (mine, right) for name, (mine, right) in found.items() if mine[: len(right)] != right}
