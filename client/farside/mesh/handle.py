"""The handle of a tensor on a mesh."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from farside.core.dtypes import Array
from farside.core.errors import UnavailableError
from farside.core.tensor_spec import TensorSpec
from farside.core.waiting import bounded
from farside.mesh.layout import Form, Layout, form_of
from farside.ops.group import split
from farside.runtime import DebugInfo, Device, Handle, Row, VirtualDevice, wait_for

T = TypeVar("T")


class MeshHandle(Row):
    __slots__ = ()

    form: Form

    def __init__(self, device: VirtualDevice, form: Form, parts: tuple[Handle, ...] = ()) -> None:
        super().__init__(device, form.spec, form.key, form, parts)

    @property
    def layout(self) -> Layout:
        self.known_spec()
        return self.form.layout

    def known_spec(self, timeout: float | None = None) -> TensorSpec:
        if self.spec.nbytes is None:
            _bounded(self._learn_sizes, timeout=timeout)
        return self.spec

    def _learn_sizes(self) -> None:
        if (axis := self.form.layout.axis) is None:
            spec = self._ask_a_replica(lambda part: part.known_spec())
            for part in self.parts:
                part.spec = spec
        self.form = form_of([part.known_spec() for part in self.parts], axis)
        self.key = self.form.key
        self.spec = self.form.spec  # last, since other threads take it as the sign that the rest is known

    def replicas(self, near: Device | None = None) -> list[Handle]:
        """The parts, with any that are lost last, and the one on `near` before the others."""
        return sorted(self.parts, key=lambda part: (_is_lost(part), part.device is not near))

    def _ask_a_replica(self, question: Callable[[Handle], T]) -> T:
        *others, last = self.replicas()
        for part in others:
            with contextlib.suppress(UnavailableError):
                return question(part)
        return question(last)

    def _needed(self) -> Sequence[Handle]:
        """The parts but for those that are lost and can be done without."""
        spare = self.form.layout.axis is None
        return [p for p in self.parts if not (_is_lost(p) and (spare or p.spec.nbytes == 0))] or self.parts

    def mended(self) -> MeshHandle:
        """The same value, with another replica standing in for each that is lost."""
        if self.form.layout.axis is not None or len(left := self._needed()) == len(self.parts):
            return self
        return MeshHandle(self.device, self.form, tuple([part if part in left else left[0] for part in self.parts]))

    def read(self, timeout: float | None = None) -> Array:
        return _bounded(self._read, timeout=timeout)

    def _read(self) -> Array:
        if self.form.layout.axis is None:
            return self._ask_a_replica(lambda part: part.read())
        layout: Any = self.layout
        holders = [part for part in self.parts if part.spec.nbytes]
        if len(holders) == 1:
            return holders[0].read()
        self.wait()  # so that nothing is downloaded in vain
        whole = np.empty(self.spec.shape, self.spec.dtype)  # type: ignore[type-var]
        for part, place in zip(self.parts, split(whole, layout.axis, layout.sizes), strict=True):
            if place.size:
                place[...] = part.read()
        return whole

    def wait(self, timeout: float | None = None) -> None:
        _bounded(self._wait, timeout=timeout)

    def _wait(self) -> None:
        needed = self._needed()
        try:
            wait_for(needed, timeout=None)
        except UnavailableError:
            if self._needed() == needed:
                raise
            self._wait()

    def debug_info(self) -> DebugInfo:
        return DebugInfo(self._summary(self._needed()).state, self.spec.nbytes, self.device.name)


@bounded
def _bounded(work: Callable[[], T], *, timeout: float | None) -> T:
    return work()


def _is_lost(part: Handle) -> bool:
    return part.debug_info().state == "lost"
