"""Random programs against NumPy, on random layouts with uneven and empty shards."""

import numpy as np
import pytest
from support import mesh_programs
from support.mesh_programs import STEPS, Pair
from support.meshes import MEMBERS, laid_out_at_random
from support.op_draws import Draws

import farside as far


def run_program(mesh, seed, steps=8):
    d, x, story = Draws(seed), None, []

    def other(given):
        array = np.asarray(d.rng.integers(-4, 5, given).astype(float) if isinstance(given, tuple) else given)
        return Pair(array, laid_out_at_random(array, mesh, d.rng))

    for _ in range(steps):
        x = x if x and x.ndim and 0 < x.size < 4000 else other(mesh_programs.shape(d))
        name = d.pick("read", "write", *STEPS)
        function, *inputs = STEPS[name](d, x, other)
        story.append(f"{name}: {[(y.shape, far.layout(y.tensor)) for y in inputs]}")
        expected = np.asarray(function(np, *[y.array for y in inputs]))
        try:
            with mesh:
                result = function(far, *[y.tensor for y in inputs])
            np.testing.assert_array_equal(result.numpy(), expected, strict=True)
            check_shards(result, expected, mesh)
            for y in inputs:
                np.testing.assert_array_equal(y.tensor.numpy(), y.array)
        except Exception as error:
            error.add_note(f"seed {seed}: {story[-1]}")
            raise
        x = Pair(expected.astype(float) % 11 - 5, result.astype(float) % 11 - 5)


def check_shards(tensor, expected, mesh):
    layout, shards = far.layout(tensor), far.shards(tensor)
    assert tuple(shard.device for shard in shards) == mesh.devices
    parts = [expected] * len(shards)
    if layout.axis is not None:
        parts = np.split(expected, np.cumsum(layout.sizes)[:-1], layout.axis)
    for shard, part in zip(shards, parts, strict=True):
        np.testing.assert_array_equal(shard.numpy(), part, strict=True)


@pytest.mark.parametrize("small_bytes", [0, 400])
@pytest.mark.parametrize("count", [1, 2, 3, 5])
@pytest.mark.parametrize(
    "seeds", [range(5), pytest.param(range(5, 30), marks=pytest.mark.thorough)], ids=["few", "many"]
)
def test_random_programs_agree_with_numpy(context, count, small_bytes, seeds):
    mesh = far.Mesh(MEMBERS[:count], gather="refuse")
    mesh._policy = mesh._policy._replace(small_bytes=small_bytes)
    mesh._gathered = lambda call: pytest.fail(f"{call.op.name} gathered")
    for number in seeds:
        run_program(mesh, [count, small_bytes, number])
