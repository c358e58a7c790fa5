"""Parquet files and folders of them, through pyarrow. Each column is an array."""

from __future__ import annotations

import bisect
import contextlib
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
from farside.core.errors import DTypeError, InvalidArgumentError, UnimplementedError
from farside.core.tensor_spec import TensorSpec
from farside.ops.files import unread
from farside.ops.files.contents import (
    MOST_ARRAYS,
    Box,
    Contents,
    Entry,
    Table,
    corrupt,
    decoding,
    label,
    library,
    unholdable,
)
from farside.ops.files.stores import Changed, Parts, Store, reporting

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


class _Group(NamedTuple):
    """A row group that is open."""

    file: _File
    reader: Any
    number: int
    first: int  # of its rows in the whole table


_NULLS = _Column("null", None)


def files_in(store: Store, root: Parts) -> list[Parts]:
    """The Parquet files in a folder and those below it, in pyarrow's order, without markers such as `_SUCCESS`."""

    def walk(below: Parts, above: frozenset[Parts]) -> Iterator[Parts]:
        for name in store.listdir((*root, *below)):
            path = (*root, *below, name)
            unread.check_table_entry(name)
            if name.startswith(("_", ".")):
                continue
            with reporting("read", "/".join((*below, name))):
                is_folder = store.is_folder(path)
            if not is_folder:
                if name.lower().endswith(_ENDINGS) or ("." not in name and store.fetch(path, 0, 4) == b"PAR1"):
                    yield (*below, name)
            elif (real := store.resolve(path)) not in above:
                yield from walk((*below, name), above | {real})

    files = list(itertools.islice(walk((), frozenset([store.resolve(root)])), MOST_ARRAYS + 1))
    if len(files) > MOST_ARRAYS:
        raise InvalidArgumentError(f"a table has at most {MOST_ARRAYS:,} files; load its folders one by one")
    return sorted(files, key="/".join)


def parse(store: Store, root: Parts, paths: Sequence[Parts]) -> Contents:
    known: list[Any] = [None, {}]
    files = [_file(store, root, path, known) for path in paths]
    groups = [(file, n) for file in files for n in range(file.metadata.num_row_groups)]
    sizes = [file.metadata.row_group(n).num_rows for file, n in groups]
    edges, longest = list(itertools.accumulate(sizes, initial=0)), max(sizes, default=1)
    table = Table(functools.partial(_group_of, store, groups, edges), edges=edges)
    contents = Contents(stamp=hashlib.sha256(ascii([(file.name, file.stamp) for file in files]).encode()).hexdigest())
    for name in dict.fromkeys(name for file in files for name in file.columns):
        with contents.refusing(name):
            dtype, shape = _common(name, [file.columns.get(name, _NULLS) for file in files])
            scratch = 3 * max(_BATCH_BYTES, math.prod(shape) * dtype.itemsize) + _MOST_PAGE_BYTES
            contents.entries[name] = Entry(
                TensorSpec((edges[-1], *shape), dtype),
                functools.partial(_fill, name),
                [max(1, size) for size in (longest, *shape)],
                table,
                scratch,
            )
    return contents


@contextlib.contextmanager
def _decoding(where: str) -> Iterator[None]:
    with decoding(where):
        try:
            yield
        except library("pyarrow", "Parquet").ArrowNotImplementedError as error:
            raise UnimplementedError(f"pyarrow cannot read {where or 'it'}: {error!s:.200}") from None


def _file(store: Store, root: Parts, below: Parts, known: list[Any]) -> _File:
    """`known` has the schema and the columns of the file before, which are mostly this one's too."""
    parquet, name = library("pyarrow.parquet", "Parquet"), "/".join(below)
    with contextlib.ExitStack() as stack:
        with reporting("read", name) if name else contextlib.nullcontext():
            file = stack.enter_context(store.read((*root, *below)))
        with _decoding(name):
            reader = parquet.ParquetFile(file.stream, pre_buffer=False)
            if (schema := reader.schema_arrow) != known[0]:
                known[:] = schema, {}
                for key, column in itertools.chain.from_iterable(_columns(field, ()) for field in schema):
                    known[1][key] = _Column("that of several columns of one name", None) if key in known[1] else column
    columns = dict(known[1])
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


@contextlib.contextmanager
def _group_of(store: Store, groups: Sequence[tuple[_File, int]], edges: Sequence[int], box: Box) -> Iterator[_Group]:
    """The box is within one row group."""
    file, number = groups[at := bisect.bisect(edges, box[0].start) - 1]
    with store.read(file.parts) as opened:
        if opened.stamp != file.stamp:
            raise Changed
        reader = library("pyarrow.parquet", "Parquet").ParquetFile(
            opened.stream,
            metadata=file.metadata,
            buffer_size=_BATCH_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        yield _Group(file, reader, number, edges[at])


def _fill(name: str, box: Box, into: Array, group: _Group) -> None:
    column, start, row = group.file.columns.get(name, _NULLS), box[0].start - group.first, 0
    if not column.path:
        into[...] = _null(name, into) if column.value is None else np.asarray(column.value)
        return
    with _decoding(where := f"{group.file.name and f'{group.file.name}: '}{label(name)}"):
        rows = max(1, _BATCH_BYTES // (8 * math.prod(column.shape)))
        for batch in group.reader.iter_batches(rows, [group.number], [".".join(column.path)], use_threads=False):
            if (skipped := max(0, start - row)) < len(batch):
                target = into[row + skipped - start :][: len(batch) - skipped]
                values = _values(name, batch.slice(skipped, len(target)), column, into)
                target[...] = values[(slice(None), *box[1:])]
            if (row := row + len(batch)) >= start + len(into):
                return
    raise corrupt(f"{where} has fewer rows than its table")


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
