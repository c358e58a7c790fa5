"""Meshes for tests, and random layouts."""

import contextlib
import types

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


def described(tensor):
    """None for a replicated tensor, and otherwise its axis and then its sizes."""
    layout = far.layout(tensor)
    return None if layout.axis is None else (layout.axis, *layout.sizes)


@contextlib.contextmanager
def bytes_moved():
    """Gives an object whose `total` is, after the block, the bytes of the tensors that workers sent to each other."""
    moved = types.SimpleNamespace()
    far.wait()
    with far.profile() as profile:
        yield moved
        far.wait()
    moved.spans = [span for span in profile._spans if span.name.startswith("send to")]
    moved.summary = profile.summary(limit=None)
    moved.total = sum(span.nbytes for span in moved.spans)
