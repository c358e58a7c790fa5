"""The ops that only a mesh issues, each member with attributes of its own. `farside.mesh` builds every op from them."""

from farside.ops.mesh import draws, layouts, moves, partials, positions, sorting

__all__ = ["draws", "layouts", "moves", "partials", "positions", "sorting"]
