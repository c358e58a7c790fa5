"""What `load` reads and `save` writes, against NumPy and the safetensors library."""

import json
import pickle
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from support.harness import W0, W1

import farside as far
from farside import errors
from farside.core.dtypes import BY_NAME

rng = np.random.default_rng(0)
SAMPLES = {name: (rng.normal(size=(3, 5)) ** 2 * 20).astype(dtype) for name, dtype in BY_NAME.items()}
SAMPLES |= {
    "complex64": SAMPLES["complex64"] * 1j + 1,
    "complex128": SAMPLES["complex128"] * 1j + 1,
    "scalar": np.array(2.5),
    "empty": np.zeros((0, 4), np.int16),
    "größe/层 0": np.array([np.nan, -0.0]),
}
PORTABLE = {name: array for name, array in SAMPLES.items() if name != "complex128"}


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        value = actual[name].numpy() if isinstance(actual[name], far.Tensor) else actual[name]
        assert (value.shape, value.dtype, value.tobytes()) == (array.shape, array.dtype, array.tobytes()), name


def test_every_dtype_round_trips_in_order(data):
    far.save("all", {name: far.asarray(array, device=W0) for name, array in SAMPLES.items()})
    loaded = far.load("all", device=W0)
    assert list(loaded) == list(SAMPLES)
    assert {str(tensor.device) for tensor in loaded.values()} == {W0}
    assert_same(loaded, SAMPLES)


def test_the_safetensors_library_reads_ours_and_we_read_its(data):
    with far.device(W0):
        far.save("ours.safetensors", SAMPLES)
        pairs = SAMPLES["complex128"].view(np.float64).reshape(3, 5, 2)
        assert_same(safetensors.numpy.load_file(data / "ours.safetensors"), {**PORTABLE, "complex128": pairs})
        safetensors.numpy.save_file(PORTABLE, data / "theirs.safetensors", metadata={"format": "np"})
        assert_same(far.load("theirs.safetensors"), PORTABLE)


def test_tensors_that_are_not_contiguous_are_saved_by_value(data):
    array = np.arange(5_000_000).reshape(1000, 5000)
    x = far.reshape(far.arange(array.size, device=W0), array.shape)
    far.save("views", {"T": x.T, "step": x[::-1, ::2], "wide": far.broadcast_to(x[0], (3, 5000)), "mask": x[x < 3]})
    expected = {"T": array.T, "step": array[::-1, ::2], "wide": array[[0, 0, 0]], "mask": np.arange(3)}
    assert_same(far.load("views", device=W0), expected)


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_npz_is_a_dict(data, write):
    write(data / "a.npz", **SAMPLES)
    assert_same(far.load("a.npz", device=W0), SAMPLES)
    write(data / "none.npz")
    assert far.load("none.npz", device=W0) == {}


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("dtype", ["<f4", ">i8", ">c16"])
@pytest.mark.parametrize("order", "CF")
def test_npy_is_a_tensor_that_can_be_written_to(data, version, dtype, order):
    array = np.arange(24).reshape(2, 3, 4).astype(dtype, order=order)
    with open(data / "a.npy", "wb") as file:
        np.lib.format.write_array(file, array, version)
    tensor = far.load("a.npy", device=W0)
    tensor += 1
    np.testing.assert_array_equal(tensor.numpy(), array + 1)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_nothing_is_unpickled(data):
    trap = np.array([Trap(data / "sprung")])
    np.save(data / "a.npy", trap)
    np.savez(data / "a.npz", x=trap)
    (data / "a.pkl").write_bytes(pickle.dumps(trap))
    with zipfile.ZipFile(data / "a.pt", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps(trap))
    for name in ("a.npy", "a.npz", "a.pkl", "a.pt"):
        with pytest.raises(errors.FarsideError, match=f"{name}.*a pickle is never read"):
            far.load(name, device=W0)
    assert not (data / "sprung").exists()


def handmade(header, payload=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + payload


def entry(dtype="U8", shape=(2,), offsets=(0, 2)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def test_bfloat16_is_safetensors_bf16_and_no_format_of_numpys_holds_it(data):
    arrays = {"w": rng.normal(size=(600, 512)).astype(far.bfloat16), "b": np.array(-2.5, far.bfloat16)}
    far.save("ours", {"w": far.asarray(arrays["w"].T, device=W0).T, "b": far.asarray(arrays["b"], device=W0)})
    theirs = dict(safetensors.deserialize((data / "ours").read_bytes()))
    assert {name: (x["dtype"], bytes(x["data"])) for name, x in theirs.items()} == {
        name: ("BF16", array.tobytes()) for name, array in arrays.items()
    }
    for device in (W0, far.Mesh([W0, W1])):
        assert_same(far.load("ours", device=device), arrays)
    far.save("parts", {"w": far.asarray(arrays["w"], device=W0), "b": far.asarray(arrays["b"], device=W1)})
    assert_same(far.load("parts", device=W0), arrays)
    np.save(data / "w.npy", arrays["w"])
    with pytest.raises(errors.DTypeError, match=r"bfloat16.*safetensors"):
        far.load("w.npy", device=W0)


def test_a_dtype_that_tensors_lack_is_refused_by_name_unless_it_is_left_out(data):
    (data / "model").write_bytes(handmade({"w": entry("F8_E5M2"), "x": entry(offsets=(2, 4))}, b"ab\1\2"))
    np.savez(data / "text.npz", w=np.array(["a"]), x=[1, 2])
    for name, dtype in (("model", "F8_E5M2"), ("text.npz", "<U1")):
        for device in (W0, {"x": W0, "w": W0}):
            with pytest.raises(errors.DTypeError, match=f"{name}.*'w' has dtype {dtype}"):
                far.load(name, device=device)
        assert far.load(name, device={"x": W0})["x"].tolist() == [1, 2]


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\xff" * 8 + b"{}",
        handmade(b"{not json"),
        handmade(b'{"a":' + b"[" * 100_000),
        handmade({"a": 1}),
        handmade({"a": entry()}, b"abc"),
        handmade({"a": entry(), "b": entry()}, b"ab"),
        handmade({"a": entry(shape=(2**40, 2**20))}, b"ab"),
        handmade({"a": entry(shape=(-1, -2))}, b"ab"),
        handmade({"a": entry(shape=(None,))}, b"ab"),
        handmade({"a": entry("BF16", offsets=(0, "2"))}, b"ab"),
        handmade({"a": entry(), "__metadata__": {"farside.complex128": '["a"]'}}, b"ab"),
        handmade({"__metadata__": {"farside.index": '{"names": ["a"], "parts": {"../x": "task"}}'}}),
    ],
    ids=range(13),
)
def test_a_malformed_header_is_data_loss(data, content):
    (data / "bad").write_bytes(content)
    with pytest.raises(errors.DataLossError, match="'bad'"):
        far.load("bad", device=W0)


@pytest.mark.parametrize("name", ["a.safetensors", "a.npy", "a.npz"])
def test_a_damaged_file_is_named_and_the_executor_goes_on(data, name):
    array = np.arange(40.0)
    safetensors.numpy.save_file({"x": array}, data / "a.safetensors")
    np.save(data / "a.npy", array)
    np.savez_compressed(data / "a.npz", x=array)
    whole, draws = (data / name).read_bytes(), np.random.default_rng(1)
    for size in [*range(0, len(whole), 17), len(whole) - 1]:
        (data / name).write_bytes(whole[:size])
        with pytest.raises(errors.DataLossError, match=name):
            far.load(name, device=W0)
    complaints = []
    for position in draws.integers(0, len(whole), 60):
        (data / name).write_bytes(whole[:position] + bytes([whole[position] ^ 0x55]) + whole[position + 1 :])
        try:
            loaded = far.load(name, device=W0)
        except errors.FarsideError as error:
            complaints.append(error)
        else:
            if name == "a.npz":  # the only one of the three with a checksum
                assert [tensor.tolist() for tensor in loaded.values()] == [array.tolist()]
    assert complaints
    assert all(isinstance(error, ValueError) and name in error.message for error in complaints), complaints
    assert far.clear_error() is None


def test_a_later_format_version_is_refused(data):
    (data / "new").write_bytes(handmade({"__metadata__": {"farside.format": "3"}}))
    with pytest.raises(errors.UnimplementedError, match=r"format version 3.*upgrade"):
        far.load("new", device=W0)


@pytest.mark.parametrize(
    ("path", "tensors", "complaint"),
    [
        ("a", [1], "a dict of tensors"),
        ("a", {1: 1}, "is a string"),
        ("a", {"__metadata__": 1}, "cannot hold a tensor named"),
        ("a", {"x": "text"}, "cannot save 'x'"),
        ("a", {"x": {"y": 1}}, "flatten"),
        ("a.npz", {"x": 1}, "writes safetensors"),
        ("", {"x": 1}, "data directory itself"),
        ("a\0", {"x": 1}, "NUL"),
        (None, {"x": 1}, "a path is"),
    ],
)
def test_a_wrong_save_writes_nothing(data, path, tensors, complaint):
    with far.device(W0), pytest.raises(errors.InvalidArgumentError, match=complaint):
        far.save(path, tensors)
    assert not list(data.iterdir())
