"""Prints the resident memory that kernels take, which has the buffers of LAPACK, pocketfft and the sorts in it.

It is a program of its own, since glibc has to be told as it starts to hand every large block straight back.
"""

import json
from pathlib import Path

import numpy as np

from support.op_scaling import prepared


def status_bytes(field, pid="self"):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(f"{field}:"))


def calls():
    rng = np.random.default_rng(0)

    def draw(shape, dtype):
        return (rng.normal(size=shape) * 20).astype(dtype)

    for dtype in ("float64", "complex64"):
        square = draw((300, 300), dtype) / 20 + 300 * np.eye(300, dtype=dtype)
        for name in [
            "cholesky",
            "det",
            "eigh",
            "eigvalsh",
            "inv",
            "matrix_rank",
            "pinv",
            "qr",
            "slogdet",
            "svd",
            "svdvals",
        ]:
            yield f"linalg.{name}", [square], {}
        for name in ("eig", "eigvals"):
            yield f"linalg.{name}", [square[:200, :200]], {}
        yield "linalg.solve", [square, square], {}
        for x in (draw((4000, 40), dtype), draw((40, 4000), dtype)):
            for name in ("pinv", "qr", "svdvals"):
                yield f"linalg.{name}", [x], {}
            yield "linalg.svd", [x], {"full_matrices": False}
        yield "linalg.qr", [draw((500, 40), dtype)], {"mode": "complete"}
        yield "backward.cofactors", [square * (np.arange(300) > 0)], {}
    for shape in ((1 << 17,), (30_011,), (4, 1 << 15), (4, 10_007)):  # the odd lengths are primes
        for dtype in ("float32", "float64"):
            for name in ("rfft", "irfft", "fftn"):
                yield f"fft.{name}", [draw(shape, dtype)], {}
    for dtype in ("int8", "float64"):
        for x in (draw(300_000, dtype), draw((150_000, 2), dtype)):
            for descending in (False, True):
                yield "sort", [x], {"axis": 0, "descending": descending}
                yield "argsort", [x], {"axis": 0, "descending": descending}
        for name in ("values", "counts", "inverse", "all"):
            yield f"unique_{name}", [rng.permutation(200_000).astype(dtype)], {}


def measure(name, inputs, attrs):
    kernel, reserved, counted_afterwards = prepared(name, inputs, attrs)
    kernel(*inputs)  # so that code is loaded, and BLAS has its own buffers
    Path("/proc/self/clear_refs").write_text("5")
    before = status_bytes("VmRSS")
    results = kernel(*inputs)
    if counted_afterwards:
        reserved += sum(x.nbytes for x in (results if isinstance(results, list) else [results]))
    return f"{name} {inputs[0].dtype}{inputs[0].shape} {attrs}", status_bytes("VmHWM") - before, reserved


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        print(json.dumps([measure(*call) for call in calls()]))
