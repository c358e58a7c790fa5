"""The formats that are known and not read, each with a way on."""

from __future__ import annotations

import codecs
from collections.abc import Sequence

from farside.core.errors import DataLossError, FarsideError, UnimplementedError

_READ = "safetensors, .npy, .npz, Zarr, HDF5, netCDF-4 and Parquet"
_TORCH = (
    "a torch pickle, and a pickle is never read",
    "if you trust it, convert it with safetensors.torch.save_file(torch.load(path), 'model.safetensors')",
)
_NETCDF = ("netCDF-3", "convert it with `nccopy -k nc4`, or with xarray.open_dataset(path).to_zarr(...)")
_PICKLE = ("pickled, and a pickle is never read", "if you trust it, unpickle it yourself and save its arrays")
_PACKED = "a compressed file", "unpack it first"
_BY_START: dict[bytes | tuple[bytes, ...], tuple[str, str]] = {
    (b"CDF\x01", b"CDF\x02", b"CDF\x05"): _NETCDF,
    b"\x80\x02\x8a\x0al\xfc\x9cF": _TORCH,
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): _PICKLE,
    (b"ARROW1", b"FEA1"): ("Arrow's Feather", "convert it with pyarrow.parquet.write_table"),
    b"PARE": ("encrypted Parquet", "decrypt it with pyarrow.parquet first"),
    b"SQLite format 3\0": ("an SQLite database", "convert a table with pandas.read_sql(...).to_parquet(...)"),
    b"GRIB": ("GRIB", "convert it with xarray.open_dataset(path, engine='cfgrib').to_zarr(...)"),
    b"GGUF": ("GGUF", "get the model's safetensors files instead"),
    b"\x0e\x03\x13\x01": ("HDF4", "convert it with h4toh5"),
    b"MATLAB 5.0": ("a MATLAB file older than 7.3", "save it with -v7.3, or convert it with scipy.io.loadmat"),
    (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"): ("TIFF", "read it with tifffile, and save it with numpy.save"),
    (b"\x1f\x8b\x08", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): _PACKED,
}
_POINTER = ("only a Git LFS pointer", "fetch the file itself with `git lfs pull`")
_TEXT = ("text, such as CSV", "convert a table with pandas.read_csv(path).to_parquet(...)")
_CONTROLS = frozenset(range(32)) - frozenset(b"\t\n\r\f\x1a")


def _refusal(what: str, cure: str) -> UnimplementedError:
    return UnimplementedError(f"it is {what}; {cure}. The formats that are read are {_READ}")


def is_text(head: bytes) -> bool:
    """In any encoding. Text may begin as a format does, but each of those has a control character early on."""
    if head.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return True
    if not any(head[1:64:2]) or not any(head[:64:2]):  # UTF-16
        head = head.replace(b"\0", b"") if len(head) > 8 else head
    return (
        len(head) > 4
        and _CONTROLS.isdisjoint(head)
        and (b"\n" in head or "\ufffd" not in head.decode(errors="replace")[:-1])
    )


def file(head: bytes) -> FarsideError:
    """Why a file that begins so is not read."""
    if is_text(head):
        return _refusal(*(_POINTER if head.startswith(b"version https://git-lfs") else _TEXT))
    for start, known in _BY_START.items():
        if head.startswith(start):
            return _refusal(*known)
    if len(head) < 9:
        return DataLossError(f"it is truncated, with only {len(head)} bytes")
    return DataLossError(f"it is in no format that is read, or its first bytes are damaged. The formats are {_READ}")


def check_table_entry(name: str) -> None:
    """These kinds of table keep the Parquet files of rows that have been deleted."""
    for ending, kind in (("_delta_log", "a Delta Lake"), (".hoodie", "a Hudi"), (".metadata.json", "an Iceberg")):
        if name.endswith(ending):
            raise _refusal(f"{kind} table", "read it with its own library, and write that as plain Parquet")


def archive(members: Sequence[str]) -> FarsideError:
    """Why a zip archive is not read, whose members these are."""
    names = {member.rpartition("/")[2] for member in members}
    if "data.pkl" in names:
        return _refusal(*_TORCH)
    if names & {"zarr.json", ".zarray", ".zgroup"}:
        return _refusal("a Zarr store in a zip archive", "unpack it first")
    return _refusal(f"a zip archive but no .npz, since it holds {members[0]!r:.200}", "unpack it first")
