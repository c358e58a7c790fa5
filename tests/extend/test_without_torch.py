"""The back ends as the default install has them. The torch back end's own tests are integration tests."""

import sys

import pytest

from farside import errors
from farside_server import Server
from farside_server.backends.torch import offer


def test_asking_for_torch_without_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(errors.FailedPreconditionError, match="pip install torch"):
        Server(listen="127.0.0.1:0", backend="torch")


def test_a_broken_torch_that_nobody_asked_for_costs_only_the_gpus(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert offer(1, on_cpu=False) == []
    assert "serving no GPU" in caplog.text


def test_an_unknown_back_end_is_refused():
    with pytest.raises(errors.InvalidArgumentError, match="'numpy' or 'torch'"):
        Server(listen="127.0.0.1:0", backend="jax")
