"""How a mesh and a layout show themselves in a notebook. They use only what the client knows already."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence

from farside.core.units import format_bytes
from farside.mesh.handle import MeshHandle
from farside.mesh.layout import runs_of
from farside.runtime import Device


def _table(caption: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        return (
            "<tr>" + "".join(f'<{tag} style="text-align: left">{html.escape(str(c))}</{tag}>' for c in cells) + "</tr>"
        )

    body = "".join(line("td", row) for row in rows)
    return f"<table><caption>{html.escape(caption)}</caption>{line('th', headings)}{body}</table>"


def mesh_table(name: str, devices: Sequence[Device]) -> str:
    return _table(f"Mesh {name}", ("Shard", "Device"), enumerate(devices))


def layout_table(x: MeshHandle) -> str:
    layout, known = x.form.layout, x.spec.nbytes is not None
    runs = [f"{run.start}:{run.stop}" for run in runs_of(layout.sizes)] if known else []
    rows = [
        (
            part.device,
            "all" if layout.axis is None else runs[n] if known else "?",
            part.spec.shape,
            "?" if part.spec.nbytes is None else format_bytes(part.spec.nbytes),
            part.debug_info().state,
        )
        for n, part in enumerate(x.parts)
    ]
    caption = "replicated" if layout.axis is None else f"split along axis {layout.axis}"
    return _table(caption, ("Device", "Positions", "Shape", "Bytes", "State"), rows)
