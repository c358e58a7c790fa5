"""NumPy's namespace, for arrays on devices: `import farside.numpy as np`."""

# ruff: noqa: F401, SIM905

import importlib as _importlib
import typing as _typing

import numpy as _np

from farside.array_api.inspection import __array_namespace_info__
from farside.core.dtypes import BY_NAME as _DTYPES
from farside.numpy import fft, lib, linalg, neighbours, protocols, reductions, ufuncs
from farside.numpy.array_type import flatiter, ndarray
from farside.numpy.calculus import convolve, correlate, diff, ediff1d, gradient, interp, trapezoid, unwrap
from farside.numpy.creation import (
    arange,
    array,
    asarray,
    asarray_chkfinite,
    ascontiguousarray,
    asfortranarray,
    astype,
    bartlett,
    blackman,
    copy,
    empty,
    empty_like,
    eye,
    from_dlpack,
    fromfunction,
    full,
    full_like,
    geomspace,
    hamming,
    hanning,
    identity,
    indices,
    kaiser,
    linspace,
    logspace,
    meshgrid,
    ones,
    ones_like,
    require,
    tri,
    vander,
    zeros,
    zeros_like,
)
from farside.numpy.einstein import einsum, einsum_path
from farside.numpy.elementwise import (
    allclose,
    angle,
    array_equal,
    array_equiv,
    clip,
    fix,
    i0,
    imag,
    isclose,
    iscomplex,
    iscomplexobj,
    isneginf,
    isposinf,
    isreal,
    isrealobj,
    nan_to_num,
    packbits,
    real,
    real_if_close,
    round,
    sinc,
    unpackbits,
)
from farside.numpy.grids import c_, mgrid, ogrid, r_
from farside.numpy.histograms import bincount, digitize, histogram, histogram2d, histogram_bin_edges, histogramdd
from farside.numpy.host import (
    apply_along_axis,
    apply_over_axes,
    array2string,
    array_repr,
    array_str,
    can_cast,
    common_type,
    format_float_positional,
    format_float_scientific,
    frombuffer,
    fromfile,
    fromiter,
    fromstring,
    genfromtxt,
    isfortran,
    isscalar,
    load,
    loadtxt,
    min_scalar_type,
    result_type,
    save,
    savetxt,
    savez,
    savez_compressed,
    vectorize,
)
from farside.numpy.indexing import (
    argwhere,
    choose,
    compress,
    copyto,
    diag,
    diag_indices,
    diag_indices_from,
    diagflat,
    extract,
    fill_diagonal,
    flatnonzero,
    ix_,
    mask_indices,
    nonzero,
    piecewise,
    place,
    put,
    put_along_axis,
    putmask,
    ravel_multi_index,
    select,
    take,
    take_along_axis,
    tril,
    tril_indices,
    tril_indices_from,
    triu,
    triu_indices,
    triu_indices_from,
    unravel_index,
    where,
)
from farside.numpy.joining import (
    append,
    array_split,
    block,
    column_stack,
    concatenate,
    delete,
    dsplit,
    dstack,
    hsplit,
    hstack,
    insert,
    repeat,
    roll,
    split,
    stack,
    tile,
    unstack,
    vsplit,
    vstack,
)
from farside.numpy.padding import pad
from farside.numpy.polynomials import (
    poly,
    polyadd,
    polyder,
    polydiv,
    polyfit,
    polyint,
    polymul,
    polysub,
    polyval,
    roots,
)
from farside.numpy.products import cross, dot, inner, kron, outer, tensordot, trace, vdot
from farside.numpy.quantiles import median, nanmedian, nanpercentile, nanquantile, percentile, quantile
from farside.numpy.reductions import (
    all,
    any,
    argmax,
    argmin,
    count_nonzero,
    cumprod,
    cumsum,
    cumulative_prod,
    cumulative_sum,
    max,
    mean,
    min,
    nanargmax,
    nanargmin,
    nancumprod,
    nancumsum,
    nanmax,
    nanmean,
    nanmin,
    nanprod,
    nanstd,
    nansum,
    nanvar,
    prod,
    ptp,
    std,
    sum,
    var,
)
from farside.numpy.shapes import (
    atleast_1d,
    atleast_2d,
    atleast_3d,
    broadcast_arrays,
    broadcast_to,
    diagonal,
    expand_dims,
    flip,
    fliplr,
    flipud,
    matrix_transpose,
    may_share_memory,
    moveaxis,
    ndim,
    ravel,
    reshape,
    resize,
    rollaxis,
    rot90,
    shape,
    shares_memory,
    size,
    sliding_window_view,
    squeeze,
    swapaxes,
    transpose,
    trim_zeros,
)
from farside.numpy.sorting import (
    argpartition,
    argsort,
    intersect1d,
    isin,
    lexsort,
    partition,
    searchsorted,
    setdiff1d,
    setxor1d,
    sort,
    sort_complex,
    union1d,
    unique,
    unique_all,
    unique_counts,
    unique_inverse,
    unique_values,
)
from farside.numpy.statistics import average, corrcoef, cov
from farside.numpy.ufuncs import ufunc

globals().update({name: neighbours.deferring(globals()[name]) for name in neighbours.METHODS})
globals().update({name: reductions.hastened(globals()[name]) for name in reductions.PLAIN})
amax, amin, around, asanyarray, concat, permute_dims, row_stack = (
    max,
    min,
    round,
    asarray,
    concatenate,
    transpose,
    vstack,
)
globals().update(ufuncs.BY_NAME)

__array_api_version__ = "2025.12"

# NumPy's names that make no sense for an array on a device, by what they are about.
_EXCLUDED = {
    **dict.fromkeys(["char", "strings", "rec", "recarray", "frompyfunc", "fromregex"], "strings, objects and records"),
    **dict.fromkeys(
        ["busday_count", "busday_offset", "busdaycalendar", "datetime_as_string", "is_busday", "isnat"], "dates"
    ),
    **dict.fromkeys(["core", "ctypeslib", "f2py", "memmap", "nditer", "nested_iters"], "raw memory"),
    **dict.fromkeys(["asmatrix", "bmat", "matrix"], "subclasses of NumPy's array"),
}
# Those that are NumPy's own, since they make no array. The modules and classes among them download what they are given.
_SHARED = """
    False_ ScalarType True_ __version__ base_repr binary_repr broadcast broadcast_shapes datetime_data dtype dtypes e
    emath errstate euler_gamma exceptions finfo get_include get_printoptions getbufsize geterr geterrcall iinfo
    index_exp inf info isdtype issubdtype iterable little_endian ma mintypecode nan ndenumerate ndindex newaxis pi
    poly1d polynomial printoptions promote_types s_ sctypeDict set_printoptions setbufsize seterr seterrcall
    show_config show_runtime test typecodes typename typing
""".split()
_SHARED += [name for name, kind in vars(_np).items() if isinstance(kind, type) and issubclass(kind, _np.generic)]
__all__ = sorted({*_SHARED, *[name for name in _np.__all__ if name in globals()], "random", "testing"})


def __getattr__(name: str) -> _typing.Any:
    if name in _EXCLUDED:
        raise AttributeError(
            f"farside.numpy has no {name}: it is for {_EXCLUDED[name]}, and an array on a device holds only numbers; "
            f"use numpy.{name} on the client, with .numpy() of any array that it needs"
        )
    if name in ("random", "testing"):
        return _importlib.import_module(f"farside.numpy.{name}")
    if name != "bfloat16" and name not in _SHARED:
        raise AttributeError(f"module 'farside.numpy' has no attribute {name!r}")
    value = globals()[name] = _DTYPES[name].type if name == "bfloat16" else getattr(_np, name)
    return value


def __dir__() -> list[str]:
    return __all__
