"""Conjugate gradients with the matrix split among workers. A small result is replicated, so Python can test it."""

import farside as far

SIZE, TOLERANCE = 1500, 1e-9


def solve(a, b):
    x, r = far.zeros_like(b), b
    direction, squared = r, r @ r
    for step in range(1, len(b) + 1):
        image = a @ direction
        length = squared / (direction @ image)
        x, r = x + length * direction, r - length * image
        squared, before = r @ r, squared
        residual = far.sqrt(squared)
        if residual < TOLERANCE:
            return x, step
        direction = r + squared / before * direction
    raise RuntimeError("no convergence")


def main():
    with far.LocalCluster(3) as cluster, far.connect(cluster), far.Mesh(gather="refuse"):
        positions = far.arange(SIZE)
        a = far.exp(-abs(positions[:, None] - positions) / 10) + far.eye(SIZE)
        b = far.random.default_rng(0).normal(size=SIZE)
        x, steps = solve(a, b)
        print(f"The matrix has {far.layout(a)}, and the solution {far.layout(x)}")
        print(f"After {steps} steps the residual is {far.linalg.vector_norm(a @ x - b):.1e}")


if __name__ == "__main__":
    main()
