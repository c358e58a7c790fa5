"""`map_shards`."""

import os

import numpy as np
import pytest
from scipy import ndimage
from support.harness import W0, W1
from support.meshes import bytes_moved, laid_out_at_random, random_sizes

import farside as far
import farside.numpy as fnp
from farside import errors


@pytest.fixture
def mesh(context):
    return far.Mesh(gather="refuse")


@pytest.mark.parametrize("infer", [None, lambda x, y: x])
def test_with_a_halo_of_any_width_a_filter_gives_what_it_does_on_the_whole(mesh, infer):
    rng = np.random.default_rng(0)
    for _ in range(25):
        a, b, halo, axis = rng.random((11, 9)), rng.random((11, 9), "f"), int(rng.integers(14)), int(rng.integers(2))

        def blur(x, y, size=2 * halo + 1):
            return ndimage.maximum_filter(x + y, size, mode="nearest")

        x = far.shard(a, mesh, axis, sizes=random_sizes(rng, a.shape[axis], 3))
        y = far.map_shards(far.remote(blur, infer=infer), x, laid_out_at_random(b, mesh, rng), halo=halo)
        np.testing.assert_array_equal(y.numpy(), blur(a, b), strict=True)
        assert far.layout(y) == far.layout(x)


def test_only_the_halo_moves(mesh):
    x = far.ones((3000, 100), device=mesh)
    with bytes_moved() as moved:
        far.map_shards(np.negative, x)
        far.map_shards(np.negative, x, halo=2)
    assert moved.total == 4 * 2 * 100 * 8


def test_results_may_be_nested_and_change_their_rows_and_other_axes(mesh):
    a = np.arange(24.0).reshape(8, 3)
    x, labels, weights = fnp.asarray(far.shard(a, mesh, sizes=[5, 0, 3])), np.arange(8), far.ones((3, 2), device=W1)

    def work(x, more, least):
        labels, weights = more["labels"], more["weights"]
        return {"kept": (x @ weights)[labels >= least], "pids": [np.array([os.getpid()])]}

    result = far.map_shards(work, x, {"labels": labels, "weights": weights}, 4)
    assert type(result["kept"]) is fnp.ndarray and far.layout(result["kept"]).sizes == (1, 0, 3)
    np.testing.assert_array_equal(result["kept"].numpy(), a[4:] @ np.ones((3, 2)))
    assert len(set(result["pids"][0].tolist())) == 2


def test_shards_run_side_by_side_even_without_infer(mesh, tmp_path):
    def meet(x, folder=str(tmp_path)):
        import time

        os.mkdir(f"{folder}/{x[0]}")
        while len(os.listdir(folder)) < 3:
            time.sleep(0.002)
        return x

    assert far.map_shards(meet, far.shard(np.arange(3), mesh)).tolist() == [0, 1, 2]


def test_a_tensor_that_is_not_split_is_one_shard(mesh):
    for device in (mesh, W0):
        y = far.map_shards(np.cumsum, far.ones(4, device=device), halo=1)
        assert y.tolist() == [1, 2, 3, 4] and str(y.device) == str(device)


def test_under_a_tape_it_needs_a_gradient(mesh):
    x = far.shard(np.ones(6), mesh)
    squared = far.custom_gradient(lambda x: (far.map_shards(np.square, x, halo=1), lambda g: 2 * x * g))
    with far.GradientTape(persistent=True) as tape:
        tape.watch(x)
        good, bad = far.sum(squared(x)), [far.sum(far.map_shards(np.square, x, halo=n) + x) for n in (0, 1)]
    assert tape.gradient(good, x).tolist() == [2] * 6
    for target in bad:
        with pytest.raises(errors.UnimplementedError, match="square has no gradient"):
            tape.gradient(target, x)


@pytest.mark.parametrize(
    ("attempt", "complaint"),
    [
        (lambda x: far.map_shards(np.sum, x), "no axis 0.*keepdims"),
        (lambda x: far.map_shards(np.sum, far.shard(x, axis=None)), "no axis 0.*keepdims"),
        (lambda x: far.map_shards(lambda x: x[1:], x, halo=1), "with a halo it has to keep"),
        (lambda x: far.map_shards(np.diag, x), "may differ only along axis 0"),
        (lambda x: far.map_shards(list, x.reshape(7, 1)), "nested alike"),
        (lambda x: far.map_shards(np.add, x, far.shard(np.ones(5), x.device)), "argument 2.*does not match"),
        (lambda x: far.map_shards(np.abs, x, halo=-1), "halo"),
        (lambda x: far.map_shards(np.abs), "at least one tensor"),
        (lambda x: far.function(lambda x: far.map_shards(np.abs, x))(x), "outside the function"),
    ],
)
def test_what_cannot_be_joined_or_aligned_is_refused(mesh, attempt, complaint):
    with pytest.raises(errors.FarsideError, match=complaint):
        attempt(far.shard(np.arange(7.0), mesh))
    far.wait()
