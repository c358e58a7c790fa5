"""Meshes for tests, and random layouts."""

import numpy as np

import farside as far

# Of the shared cluster. The first three are on different workers.
MEMBERS = [f"/job:{task}/cpu:{cpu}" for cpu in (0, 1) for task in ("worker/task:0", "worker/task:1", "ps/task:0")]


def splitting(mesh):
    """Make a mesh take no tensor for small, so that tiny ones go the ways of large ones."""
    mesh._policy = mesh._policy._replace(small_bytes=0)
    return mesh


def splitting_mesh(count, **options):
    return splitting(far.Mesh(MEMBERS[:count], **options))


def random_sizes(rng, length, count):
    """They add up to a length, and some may be zero."""
    return np.diff([0, *sorted(rng.integers(0, length + 1, count - 1)), length]).tolist()


def laid_out_at_random(array, mesh, rng):
    if not array.ndim or rng.random() < 0.15:
        return far.shard(array, mesh, None)
    axis = int(rng.integers(array.ndim))
    sizes = None if rng.random() < 0.3 else random_sizes(rng, array.shape[axis], len(mesh.devices))
    return far.shard(array, mesh, axis, sizes=sizes)
