"""Parquet files and folders of them, through pyarrow. Each column is an array."""

from __future__ import annotations

import bisect
import functools
import hashlib
import itertools
import math
import re
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from farside.core.dtypes import FLOATING, Array, DType
from farside.core.errors import DTypeError, InvalidArgumentError
from farside.core.tensor_spec import TensorSpec
from farside.ops.files.contents import MOST_ARRAYS, Box, Contents, Entry, corrupt, decoding, label, library, unholdable
from farside.ops.files.stores import Changed, Parts, Store

_ENDINGS = (".parquet", ".parq", ".pq")
_BATCH_BYTES = 1 << 20
_MOST_PAGE_BYTES = 8 << 20  # Nothing says how large a column's pages are. Writers aim at 1 MiB.
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class _Column(NamedTuple):
    """In one file."""

    type: str
    dtype: DType | None  # None if no tensor can hold it, or if it has only nulls
    shape: tuple[int, ...] = ()  # of a row
    path: Parts = ()  # empty if the file's folder gives its value
    value: int | None = None


class _File(NamedTuple):
    parts: Parts
    name: str
    stamp: str
    metadata: Any
    columns: dict[str, _Column]


_NULLS = _Column("null", None)


def files_in(store: Store, root: Parts) -> list[Parts]:
    """The Parquet files in a folder and those below it, in pyarrow's order, without markers such as `_SUCCESS`."""

    def walk(below: Parts, above: frozenset[Parts]) -> Iterator[Parts]:
        for name in store.listdir((*root, *below)):
            path = (*root, *below, name)
            if name.startswith(("_", ".")):
                continue
            if not store.is_folder(path):
                if name.lower().endswith(_ENDINGS) or ("." not in name and store.fetch(path, 0, 4) == b"PAR1"):
                    yield (*below, name)
            elif (real := store.resolve(path)) not in above:
                yield from walk((*below, name), above | {real})

    files = list(itertools.islice(walk((), frozenset([store.resolve(root)])), MOST_ARRAYS + 1))
    if len(files) > MOST_ARRAYS:
        raise InvalidArgumentError(f"a table has at most {MOST_ARRAYS:,} files; load its folders one by one")
    return sorted(files, key="/".join)


def parse(store: Store, root: Parts, paths: Sequence[Parts]) -> Contents:
    files = [_file(store, root, path) for path in paths]
    groups = [(file, n) for file in files for n in range(file.metadata.num_row_groups)]
    sizes = [file.metadata.row_group(n).num_rows for file, n in groups]
    table = _Table(store, groups, list(itertools.accumulate(sizes, initial=0)))
    contents = Contents(stamp=hashlib.sha256(ascii([(file.name, file.stamp) for file in files]).encode()).hexdigest())
    for name in dict.fromkeys(name for file in files for name in file.columns):
        with contents.refusing(name):
            dtype, shape = _common(name, [file.columns.get(name, _NULLS) for file in files])
            scratch = 3 * max(_BATCH_BYTES, math.prod(shape) * dtype.itemsize) + _MOST_PAGE_BYTES
            contents.entries[name] = Entry(
                TensorSpec((table.edges[-1], *shape), dtype),
                functools.partial(table.fill, name),
                [max(1, size) for size in (max(sizes, default=1), *shape)],
                table.edges,
                scratch,
            )
    return contents


def _file(store: Store, root: Parts, below: Parts) -> _File:
    parquet, name = library("pyarrow.parquet", "Parquet"), "/".join(below)
    with store.read((*root, *below)) as file, decoding(name):
        reader = parquet.ParquetFile(file.stream, pre_buffer=False)
        columns: dict[str, _Column] = {}
        for key, column in itertools.chain.from_iterable(_columns(field, ()) for field in reader.schema_arrow):
            columns[key] = _Column("that of several columns of one name", None) if key in columns else column
    for key, _, text in (urllib.parse.unquote(folder).partition("=") for folder in below[:-1] if "=" in folder):
        columns.setdefault(key, _partition(text))
    return _File((*root, *below), name, file.stamp, reader.metadata, columns)


def _partition(text: str) -> _Column:
    if not re.fullmatch(r"-?[0-9]{1,18}", text):
        return _NULLS if text == _NO_PARTITION else _Column("string", None)
    dtype = np.dtype(np.int32 if -(2**31) <= int(text) < 2**31 else np.int64)
    return _Column(str(dtype), dtype, value=int(text))


def _columns(field: Any, above: Parts) -> Iterator[tuple[str, _Column]]:
    types, path = library("pyarrow", "Parquet").types, (*above, field.name)
    shape: list[int] = []
    kind = getattr(field.type, "storage_type", field.type)
    if types.is_struct(kind):
        yield from itertools.chain.from_iterable(_columns(inner, path) for inner in kind)
        return
    while types.is_fixed_size_list(kind):
        kind, shape = kind.value_type, [*shape, kind.list_size]
    if types.is_dictionary(kind):
        kind = kind.value_type
    numeric = types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)
    dtype = np.dtype(kind.to_pandas_dtype()) if numeric else None
    yield "/".join(path), _NULLS if types.is_null(field.type) else _Column(str(field.type), dtype, tuple(shape), path)


def _common(name: str, columns: Sequence[_Column]) -> tuple[DType, tuple[int, ...]]:
    """The dtype of a column, and the shape of its rows, from what each file has."""
    present = [column for column in columns if column is not _NULLS]
    for column in present:
        if column.dtype is None:
            raise unholdable(name, column.type)
    if len(shapes := {column.shape for column in present}) > 1:
        raise DTypeError(f"{label(name)} has lists of different lengths in different files; load them one by one")
    return np.result_type(*{column.dtype for column in present} or [np.float64]), min(shapes, default=())


class _Table(NamedTuple):
    store: Store
    groups: list[tuple[_File, int]]
    edges: list[int]

    def fill(self, name: str, box: Box, into: Array) -> None:
        """The box is within one row group."""
        file, group = self.groups[at := bisect.bisect(self.edges, box[0].start) - 1]
        column, start = file.columns.get(name, _NULLS), box[0].start - self.edges[at]
        if not column.path:
            into[...] = _null(name, into) if column.value is None else column.value
            return
        parquet, row = library("pyarrow.parquet", "Parquet"), 0
        with self.store.read(file.parts) as opened, decoding(f"{file.name and f'{file.name}: '}{label(name)}"):
            if opened.stamp != file.stamp:
                raise Changed
            reader = parquet.ParquetFile(
                opened.stream,
                metadata=file.metadata,
                buffer_size=_BATCH_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            rows = max(1, _BATCH_BYTES // (8 * math.prod(column.shape)))
            for batch in reader.iter_batches(rows, [group], [".".join(column.path)], use_threads=False):
                if (skipped := max(0, start - row)) < len(batch):
                    target = into[row + skipped - start :][: len(batch) - skipped]
                    values = _values(name, batch.slice(skipped, len(target)), column, into)
                    target[...] = values[(slice(None), *box[1:])]
                if (row := row + len(batch)) >= start + len(into):
                    return
            raise corrupt(f"{label(name)} has fewer rows than its table")


def _null(name: str, into: Array) -> float:
    if into.dtype not in FLOATING:
        raise DTypeError(f"{label(name)} has nulls, which {into.dtype} cannot hold; pass a float dtype= to get NaN")
    return math.nan


def _values(name: str, batch: Any, column: _Column, into: Array) -> Array:
    values = batch.column(column.path[0])
    for key in column.path[1:]:
        values = getattr(values, "storage", values)
        values = values.flatten()[values.type.get_field_index(key)]
    return _flat(name, getattr(values, "storage", values), column.shape, into)


def _flat(name: str, values: Any, shape: tuple[int, ...], into: Array) -> Array:
    null = _null(name, into) if values.null_count else None
    if not shape:
        values = values.dictionary_decode() if hasattr(values, "dictionary") else values
        array: Array = values.to_numpy(zero_copy_only=False)
        return array if null is None else array.astype(np.float64)
    array = _flat(name, values.flatten(), shape[1:], into).reshape(-1, *shape)  # which leaves out the null lists
    if null is None:
        return array
    whole = np.full((len(values), *shape), null)
    whole[values.is_valid().to_numpy(zero_copy_only=False)] = array
    return whole
