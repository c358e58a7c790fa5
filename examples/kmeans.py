"""k-means on points that are split across workers. Only the sums and counts of each cluster travel."""

import numpy as np

import farside as far

CLUSTERS, STEPS = 4, 10


def improve(points, centres, combine):
    """One step of Lloyd's algorithm. A cluster with no points keeps its centre."""
    distances = far.sum(centres**2, axis=1) - 2 * points @ centres.T  # but for a term that is the same along each row
    members = far.astype(far.argmin(distances, axis=1, keepdims=True) == far.arange(CLUSTERS), points.dtype)
    sums, counts = combine([members.T @ points, far.sum(members, axis=0)[:, None]])
    return far.where(counts > 0, sums / counts, centres)


def main():
    rng = np.random.default_rng(0)
    truth = np.array([[-4.0, 0], [0, 4], [4, 0], [0, -4]])
    points = truth[rng.integers(CLUSTERS, size=100_000)] + rng.normal(size=(100_000, 2))
    start = np.array([[-1.0, 1], [1, 2], [2, -1], [-1, -3]])

    expected = far.asarray(start)
    for _ in range(STEPS):
        expected = improve(far.asarray(points), expected, list)

    with far.LocalCluster(3) as cluster, far.connect(cluster) as context:
        with far.ParallelDevice([f"/job:worker/task:{n}" for n in range(3)]) as device:
            shards, centres = device.split(points), far.asarray(start)
            for _ in range(STEPS):
                centres = improve(shards, centres, far.all_reduce)
        found = device.unpack(centres)[0].numpy()
        between = context.worker_status("/job:worker/task:0").peer_bytes_sent
        print(f"Shards of {[len(shard) for shard in device.unpack(shards)]} points; one worker sent {between} bytes")

    np.testing.assert_allclose(found, expected.numpy(), atol=1e-9)
    print(f"The centres match one device's:\n{found.round(2)}")


if __name__ == "__main__":
    main()
