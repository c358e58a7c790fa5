"""PCA and least squares on a matrix that is larger than any worker's memory limit."""

import farside as far

ROWS, FEATURES, LIMIT = 500_000, 30, 100_000_000


def pca(x, count):
    """The directions of greatest variance, and the share of the variance along each."""
    centred = x - far.mean(x, axis=0)
    variances, directions = far.linalg.eigh(centred.T @ centred / (len(x) - 1))
    return far.flip(directions, axis=1)[:, :count], far.flip(variances)[:count] / far.sum(variances)


def least_squares(x, y):
    return far.linalg.solve(x.T @ x, x.T @ y)


def main():
    with far.LocalCluster(4, memory_limit=LIMIT) as cluster, far.connect(cluster) as context, far.Mesh(gather="refuse"):
        rng = far.random.default_rng(0)
        x = rng.normal(size=(ROWS, FEATURES))  # each worker draws its own rows
        x[:, :3] *= far.asarray([30.0, 20.0, 10.0])
        print(f"{x.size * 8 / 1e6:.0f} MB on workers of {LIMIT / 1e6:.0f} MB each: {far.layout(x)}")

        directions, shares = pca(x, 3)
        print(f"Three components, along features {far.argmax(abs(directions), axis=0)}, explain {shares.sum():.1%}")

        truth = far.linspace(-1, 1, FEATURES)
        weights = least_squares(x, x @ truth + rng.normal(size=ROWS))
        print(f"Least squares finds the weights to within {abs(weights - truth).max():.4f}")
        print(f"{context.traffic().bytes_received / 1000:.0f} kB came to the client")


if __name__ == "__main__":
    main()
