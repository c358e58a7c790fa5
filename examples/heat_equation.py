"""Heat spreads through a plate. The slices are NumPy's, and only the rows at the shards' edges travel."""

import numpy as np

import farside as far

SIZE, STEPS = 600, 100


def simulate(xp):
    u = xp.zeros((SIZE, SIZE))
    u[SIZE // 4 : SIZE // 2, SIZE // 4 : SIZE // 2] = 100.0
    for _ in range(STEPS):
        u[1:-1, 1:-1] += 0.2 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1])
    return u


def main():
    with far.LocalCluster(3) as cluster, far.connect(cluster) as context, far.Mesh() as mesh:
        u = simulate(far)
        np.testing.assert_array_equal(u.numpy(), simulate(np))
        sent = sum(context.worker_status(device).peer_bytes_sent for device in mesh.devices)
        print(f"{STEPS} steps match NumPy's to the bit, in {far.layout(u)}")
        print(f"The workers sent each other {sent / STEPS / (8 * SIZE):.0f} rows of {SIZE} for each step")


if __name__ == "__main__":
    main()
