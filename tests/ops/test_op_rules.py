"""What the rules refuse, and what they make of unknown dimensions. No kernel runs here unless a test says so."""

import ast
import itertools
import re
import tracemalloc

import numpy as np
import pytest
from support.doc_blocks import ROOT
from support.op_cases import CASES, indexing_call

import farside as far
from farside import TensorSpec, errors
from farside.core import dtypes
from farside.ops.indexing import WINDOW
from farside.ops.table import OPS, infer_outputs


def spec(*shape, dtype="float32"):
    return TensorSpec(shape, dtype)


@pytest.mark.parametrize(
    ("name", "specs", "attrs", "expected"),
    [
        ("add", [spec(None, 1), spec(3, dtype="float64")], {}, spec(None, 3, dtype="float64")),
        ("add", [spec(None), spec(4)], {}, spec(4)),
        ("add", [spec(None), spec(1)], {}, spec(None)),
        ("matmul", [spec(None, 8), spec(None, 2)], {}, spec(None, 2)),
        ("sum", [spec(None, 3, dtype="int8")], {"axis": 0}, spec(3, dtype="int64")),
        ("reshape", [spec(None, 6)], {"shape": [-1, 2, 3]}, spec(None, 2, 3)),
        ("concat", [spec(2, None), spec(3, 4)], {}, spec(5, 4)),
        ("concat", [spec(None, 4), spec(3, 4)], {}, spec(None, 4)),
        ("nonzero", [spec(2, 2)], {}, (spec(None, dtype="int64"),) * 2),
        ("linalg.cholesky", [spec(None, 5)], {}, spec(5, 5)),
        ("fft.rfft", [spec(None, 8)], {}, spec(None, 5, dtype="complex64")),
    ],
)
def test_what_can_be_known_is_inferred(name, specs, attrs, expected):
    assert far.infer_shapes(name, *specs, **attrs) == expected


@pytest.mark.parametrize(
    ("name", "specs", "attrs", "error", "words"),
    [
        ("ad", [], {}, ValueError, "did you mean 'add'"),
        ("add", [spec(2)], {}, ValueError, "takes 2 inputs"),
        ("add", [spec(2), (2,)], {}, TypeError, "TensorSpec"),
        ("add", [spec(None, 2), spec(3)], {}, ValueError, r"\(None, 2\) and \(3,\)"),
        ("bitwise_or", [spec(2), spec(2)], {}, TypeError, "float32"),
        ("matmul", [spec(2, 3), spec(2, 3)], {}, ValueError, "inner sizes"),
        ("sum", [spec(2)], {"axis": 1}, errors.AxisError, "axis 1"),
        ("sum", [spec(2, 2)], {"axis": (0, -2)}, ValueError, "twice"),
        ("sum", [spec(2)], {"axes": 0}, TypeError, "'axes'.*axis, dtype, keepdims"),
        ("sum", [], {}, TypeError, "^sum"),
        ("max", [spec(0, 2)], {"axis": 0}, ValueError, "empty"),
        ("astype", [spec(2, dtype="complex64")], {"dtype": "float32"}, TypeError, "imaginary"),
        ("arange", [], {"start": 300, "dtype": "int8"}, OverflowError, "int8"),
        ("arange", [], {"start": 0, "stop": 1, "step": 0}, ValueError, "zero"),
        ("linalg.inv", [spec(2, 3)], {}, ValueError, "square"),
        ("take", [spec(3), spec(1)], {}, TypeError, "integer"),
    ],
)
def test_mistakes_are_named(name, specs, attrs, error, words):
    with pytest.raises(error, match=words) as caught:
        far.infer_shapes(name, *specs, **attrs)
    assert isinstance(caught.value, errors.FarsideError)


ODD_VALUES = [None, True, -1, 0, 2, 7, -7, 0.5, float("nan"), 1j, "x", b"", (), (0,), (0, 0), (None,), ((0,), 1)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", sorted(CASES.keys() & OPS.keys()))
def test_attributes_that_a_rule_accepts_give_the_result_that_it_promised(name):
    """A worker reserves memory by the rule, whatever attributes a client has sent."""
    op = OPS[name]
    for example in itertools.islice((e for e in CASES[name].examples(30) if e.expected is not None), 6):
        inputs, good = example.inputs, example.keywords
        if "key" in good:
            inputs, good = indexing_call(name, inputs, good["key"])
        for attrs in [{**good, key: value} for key in good for value in ODD_VALUES]:
            try:
                specs, multiple = infer_outputs(op, [TensorSpec(x.shape, x.dtype) for x in inputs], attrs)
            except errors.FarsideError as error:
                assert not isinstance(error, errors.UnknownError), attrs
                continue
            try:
                with np.errstate(all="ignore"):
                    outputs = op.kernel(*inputs, **attrs)
            except IndexError:
                assert name.startswith("take"), attrs  # The indices were drawn for another axis.
                continue
            for promised, output in zip(specs, outputs if multiple else [outputs], strict=True):
                assert promised.accepts(output.shape, output.dtype), attrs


@pytest.mark.parametrize("offset", [2**63, -(2**70)])
def test_a_diagonal_may_lie_anywhere(offset):
    x = far.ones((2, 3))
    assert not far.eye(2, k=offset).numpy().any()
    assert far.linalg.diagonal(x, offset=offset).tolist() == []
    assert (int(far.tril(x, k=offset).sum()), int(far.triu(x, k=offset).sum())) == ((6, 0) if offset > 0 else (0, 6))


def test_complex_expm1_has_the_standards_limits():
    result = far.expm1(far.asarray([complex(far.inf, 0), complex(-far.inf, far.inf), 1e-20j]))
    assert result.tolist() == [complex(far.inf, 0), -1, np.expm1(1e-20j)]


def test_rules_allocate_nothing_for_large_shapes():
    huge = spec(10**6, 10**6)
    tracemalloc.start()
    try:
        for name, attrs in [("sin", {}), ("tril", {}), ("linalg.inv", {}), ("fft.fft", {}), ("edges", {"count": 3})]:
            far.infer_shapes(name, huge, **attrs)
        assert far.infer_shapes("getitem", huge, index=((None, None, 2),)).shape == (500_000, 10**6)
        assert far.infer_shapes("arange", start=10**15).shape == (10**15,)
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("start", [-1, 4])
def test_a_window_that_does_not_fit_is_not_cut_short(start):
    with pytest.raises(errors.OutOfRangeError):
        far.execute("getitem", far.zeros((1, 5)), start, index=("...", (WINDOW, 2, 1)))


@pytest.mark.parametrize("name", dtypes.BY_NAME)
def test_each_dtype_is_in_one_basic_category_in_either_byte_order(name):
    basic = {
        "bool": dtypes.BOOLEAN,
        "int": dtypes.SIGNED,
        "uint": dtypes.UNSIGNED,
        "float": dtypes.REAL_FLOATING,
        "complex": dtypes.COMPLEX,
    }
    for dtype in (np.dtype(name), np.dtype(name).newbyteorder()):
        assert [stem for stem, category in basic.items() if dtype in category] == [name.rstrip("0123456789")]


def lines_that_classify_a_dtype(source):
    """Many things have a `kind`, so a dtype's is told by its owner's name or by the letters it is compared with."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            if node.attr in ("issubdtype", "iscomplexobj", "isrealobj", "typecodes") or re.fullmatch(
                r"(?is)np\.isdtype|.*(dtype|result_type).*\.kind", ast.unparse(node)
            ):
                yield node.lineno
        elif isinstance(node, ast.Compare) and re.search(r"kind (==|!=|in|not in) .?'[biufcOV]+'", ast.unparse(node)):
            yield node.lineno


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("k = x.dtype.kind", True),
        ("as_dtype(x).kind", True),
        ("target.kind not in 'cb'", True),
        ("source.kind in ('i', 'u')", True),
        ("np.issubdtype(d, np.floating)", True),
        ("device.kind == 'CPU'", False),
    ],
)
def test_the_search_for_code_that_classifies_dtypes(source, found):
    assert any(lines_that_classify_a_dtype(source)) == found


def test_dtypes_are_classified_only_by_the_categories_of_core_dtypes():
    paths = [path for folder in ("client", "server") for path in (ROOT / folder).rglob("*.py")]
    assert paths
    found = {f"{path}:{line}" for path in paths for line in lines_that_classify_a_dtype(path.read_text("utf-8"))}
    assert found == set()
