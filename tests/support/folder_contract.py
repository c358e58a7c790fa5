"""What every kind of data directory has to do alike."""

from pathlib import Path

import pytest

import farside as far
from farside import errors, files


def check_folders():
    """The data directory of the default device must be empty."""
    assert files.listdir() == []
    files.makedirs("a/b/c")
    files.makedirs("a/b")
    far.save("a/x[1]*", {"x": 1})
    far.save("a/x1", {"x": 2})
    far.save(Path("new/folder/x"), {})
    assert (files.listdir("a"), files.listdir("a/b/c/"), files.listdir("a/..")) == (
        ["b", "x1", "x[1]*"],
        [],
        ["a", "new"],
    )
    assert [files.exists(path) for path in ("a/b/c", "a/x1", ".", "a/x", "a/x1/y")] == [True] * 3 + [False] * 2
    for call, kind, builtin in [
        (lambda: files.listdir("absent"), errors.NotFoundError, FileNotFoundError),
        (lambda: files.listdir("a/x1"), errors.NotFoundError, FileNotFoundError),
        (lambda: files.rmtree("absent"), errors.NotFoundError, FileNotFoundError),
        (lambda: far.load("absent"), errors.NotFoundError, FileNotFoundError),
        (lambda: far.load("a"), errors.InvalidArgumentError, ValueError),
        (lambda: files.makedirs("a/x1"), errors.AlreadyExistsError, FileExistsError),
        (lambda: files.makedirs("a/x1/y"), errors.AlreadyExistsError, FileExistsError),
        (lambda: files.makedirs("a", exist_ok=False), errors.AlreadyExistsError, FileExistsError),
        (lambda: far.save("a/b", {}), errors.AlreadyExistsError, FileExistsError),
        (lambda: files.rmtree("a/.."), errors.PermissionDeniedError, PermissionError),
        (lambda: files.listdir(".."), errors.PermissionDeniedError, PermissionError),
    ]:
        with pytest.raises(kind, match=r"cannot .* '(a|\.)") as caught:
            call()
        assert isinstance(caught.value, builtin)
    files.rmtree("a/x[1]*")
    assert far.load("a/x1")["x"].item() == 2
    files.rmtree("a")
    assert files.listdir() == ["new"]
    assert far.clear_error() is None
