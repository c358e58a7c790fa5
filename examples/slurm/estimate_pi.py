"""Estimate pi on every task of a Slurm allocation. Submit it with job.sbatch."""

import farside as far

POINTS = 1_000_000

with far.SlurmCluster() as cluster, far.connect(cluster) as context:
    hits = []
    for seed, device in enumerate(context.devices()):
        with far.device(device):
            points = far.random.default_rng(seed).random((POINTS, 2))
            hits.append(far.count_nonzero(far.sum(points * points, axis=1) < 1))
    print(f"pi is about {4 * sum(map(int, hits)) / (POINTS * len(hits)):.2f}, say {len(hits)} workers")
