"""A plug-in that wraps SciPy's Bessel function, with its gradient. Needs `pip install scipy`.

Give it to a worker with `farside worker --plugin examples/scipy_plugin.py`, or run it to see it used.
"""

import numpy as np
import scipy.special

import farside as far

FARSIDE_PLUGIN_API = 1
__version__ = "1.0"


def same_as_input(x: far.TensorSpec) -> far.TensorSpec:
    if x.dtype not in (far.float32, far.float64):
        raise TypeError(f"bessel_j takes float32 or float64, not {x.dtype}")
    return x


@far.register_op("bessel_j", infer=same_as_input)
def kernel(x: np.ndarray, *, order: float) -> np.ndarray:
    return scipy.special.jv(order, x).astype(x.dtype)


def bessel_j(x: far.Tensor, order: float) -> far.Tensor:
    return far.execute("bessel_j", x, order=order)


@far.register_gradient("bessel_j")
def gradient(op, upstream: far.Tensor) -> far.Tensor:
    # Written in ops, so it runs on the worker too and has a gradient of its own.
    (x,), order = op.inputs, op.attrs["order"]
    return upstream * (bessel_j(x, order - 1) - bessel_j(x, order + 1)) / 2


def main() -> None:
    with far.LocalCluster(1, plugins=[__file__]) as cluster, far.connect(cluster, device="/job:worker"):
        x = far.asarray([2.0, 5.0, 9.0])
        for _ in range(6):  # Newton's method
            with far.GradientTape() as tape:
                tape.watch(x)
                y = bessel_j(x, order=0)
                total = far.sum(y)
            x = x - y / tape.gradient(total, x)
        print(f"The first zeros of J0, found on {x.device}: {x.numpy()}")
        print(f"SciPy's own: {scipy.special.jn_zeros(0, 3)}")


if __name__ == "__main__":
    main()
