"""What the peers' tuned forms do to one block of rows. `xp` is NumPy for Dask, and torch for Heat."""

from __future__ import annotations

from typing import Any

from benchmarks import programs


def strips(length: int, rows: int) -> list[slice]:
    """Runs of rows, for working on a block in pieces that stay in the cache."""
    return [slice(start, min(start + rows, length)) for start in range(0, length, rows)]


def black_scholes(xp: Any, rows: int, price: Any, strike: Any, years: Any) -> Any:
    calls = xp.empty_like(price)
    for strip in strips(len(price), rows):
        calls[strip] = programs.black_scholes(xp, price[strip], strike[strip], years[strip])
    return calls


def sweep_into(xp: Any, u: Any, new: Any) -> None:
    inner = new[1:-1, 1:-1]
    xp.add(u[:-2, 1:-1], u[2:, 1:-1], out=inner)
    inner += u[1:-1, :-2]
    inner += u[1:-1, 2:]
    inner *= 0.25


def sweeps(xp: Any, rows: int, steps: int, block: Any) -> Any:
    """Every sweep on one strip before the next strip. A strip takes a margin of one row for each sweep."""
    result = xp.empty_like(block)
    for strip in strips(len(block), rows):
        first = max(0, strip.start - steps)
        u, new = (xp.asarray(block[first : strip.stop + steps], copy=True) for _ in range(2))
        for _ in range(steps):
            sweep_into(xp, u, new)
            u, new = new, u
        result[strip] = u[strip.start - first : strip.stop - first]
    return result


def logistic_gradient(xp: Any, rows: int, x: Any, y: Any, w: Any) -> Any:
    return sum(programs.logistic_gradient(xp, x[strip], y[strip], w) for strip in strips(len(x), rows))


def cluster_totals(xp: Any, rows: int, x: Any, centres: Any) -> Any:
    """For each centre, the sum of the points that are nearest to it, and in a last column their number."""
    sums, counts = xp.zeros_like(centres), xp.zeros_like(centres[:, 0])
    identity = xp.eye(len(centres), dtype=xp.float64)
    scaled, norms = -2 * centres.T, (centres * centres).sum(1)
    for strip in strips(len(x), rows):
        distances = x[strip] @ scaled
        distances += norms
        nearest = distances.argmin(1)
        if xp.__name__ == "torch":
            sums.index_add_(0, nearest, x[strip])
        else:
            sums += identity.take(nearest, 0).T @ x[strip]
        counts += xp.bincount(nearest, minlength=len(centres))
    return xp.column_stack((sums, counts))


def triangle(xp: Any, rows: int, x: Any) -> Any:
    """The R of a QR factorization, from those of the strips."""

    def factor(part: Any) -> Any:
        found = xp.linalg.qr(part, mode="r")
        return found[1] if isinstance(found, tuple) else found  # torch gives an empty Q too

    return factor(xp.concat([factor(x[strip]) for strip in strips(len(x), rows)]))
