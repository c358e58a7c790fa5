"""Calls of every function, ufunc and method of `farside.numpy`, as text that runs with either namespace as `np`.

An entry is a line of names, and under it calls with `;` between them. A call is a list of arguments, or an expression
with `$` for the name. `{a|b}` stands for one call with each, and so do X and Y for the arrays in `GROUPS`. The other
capitals are the arrays of `numpy_checks.ARRAYS`. A call that NumPy refuses has to be refused.
"""

import re

import numpy as np

GROUPS = {"X": "{A|B|I|U|H|F|C|N|W|E|Z|K|V|T}", "Y": "{A|B|I|F|C|N|E}"}
_UFUNCS = {
    f.__name__: f for f in vars(np).values() if isinstance(f, np.ufunc) and not f.signature and f is not np.isnat
}
UNARY, BINARY = (" ".join(name for name, f in _UFUNCS.items() if f.nin == count) for count in (1, 2))
_METHODS = (
    "linear lower higher midpoint nearest inverted_cdf averaged_inverted_cdf closest_observation hazen weibull "
    "interpolated_inverted_cdf median_unbiased normal_unbiased"
)
METHOD = "'{" + _METHODS.replace(" ", "|") + "}'"
PAIR = "{A, A2|C, C|B, B|I, F|E, E|A[:1], A|W, A}"

_UFUNC_CASES = """
UNARY
    {B|I|U|H|A|C|W|E|Z}
BINARY
    {A, A2|I, J4|B, B[0]|U, 2|F, 2.5|2, H|C, A|W, N|E, V3|Z, K}; $.reduce({I|A|B}); $.accumulate({I|N}, 1)
negative sqrt isnan rint degrees invert
    {A|I}, {O|out=O|out=(O,)|out=OI|out=O4|out=...}; I, out=O, where={B|B[0]|False|I}; {I|A}, dtype={'f4'|int|complex}
    A, out=A; Z, out=...; 4; [1, 4]; I, OI, casting='unsafe'; A, A, A; A, nonsense=1; U, casting='{no|safe}'
add subtract divide maximum less logical_or fmod power ldexp
    I, J4, {O|out=OI|out=O4|out=OF|out=I|out=J4}; A, 2, out={A|O}, where={B|B[:, :1]|[True, False, True, False]}
    {I|A}, J4, dtype={'f4'|int|bool}; A, F, out=OI, casting='unsafe'; {F|U}, {A|2}, casting='{no|safe|equiv}'; 3, 2
    U, 300; U, -1; A, V3; [1, 2, 3, 4], I; V4, 2, out=O; I, I, signature='dd->d'; F, A, out=F; 1, 2, out=O; A
    $.outer({V3, J4|I, 2|E, J4}); $.outer(V3, J4, out=O); A, 2, dtype='f4', out=O; A, 2, dtype=int, casting='unsafe'
divmod modf frexp
    $(*[A, 2][:$.nin], {O, OF|out=(None, O)|out=(O, OF), where=B|dtype='f4'|out=...|O|out=O})
add multiply maximum minimum logical_and logical_or logical_xor fmax subtract bitwise_or hypot gcd
    $.reduce({I|N}, {None|1|(0, 1)|()|2}); $.reduce({E|Z|U|C}); $.reduce(I, 1, {float|'i1'|bool}); $.reduce(I, out=O4)
    $.reduce(I, axis=-1, keepdims=True); $.reduce({I|E}, initial=3); $.reduce(I, 1, where=B, initial=1)
    $.reduce(I, where=B); $.reduce(J, out=...); $.reduce(J[:0], None)
    $.accumulate({U|B|E|Z}); $.accumulate(I, -1, float); $.accumulate(I, out=O)
    $.reduceat({J|I|B}, [0, 2, 1]); $.reduceat(I, J4 % 3, 1, float); $.reduceat(I, {[]|[9]|V|[[0]]})
    $.reduceat(I, [0, 1, 2], out=O)
    $.at({J|V}, {[0, 0, 2]|J4|1|slice(2)|V > 0|[]|[9]}, 2); $.at(I, ([0, 0], [1, 1]), [2, 3]); $.at(I, [0, 0], J4)
    $.at(I.T, [0, 0], 1); $.at(U, [0, 0], 200); $.at(B, [0, 0], True); $.at(J, [0, 0], -1.5); $.at(J, [0])
negative sqrt
    $.at(V, [0, 0, 1]); $.reduce(V); $.accumulate(V); $.outer(V, V); $.at(V, [0], 1)
matmul linalg.matmul
    {A|B|I|H|C|W|T|V4}, {Q|V4|I.T}; E, A; E.T, E; A, A; A, 2; B, B.T
matmul
    A, Q, {O|dtype='f4', casting='unsafe'|out=A}; A, A, axes=[(0, 1), (1, 0), (0, 1)]
vecdot linalg.vecdot
    {A|I|C|B|T}, {C|V4}; A, A, axis=0; E, E, axis={0|1}; A, V3
vecdot
    A, A, {O3|keepdims=True|dtype=complex}; A, A, axis=0, keepdims=True
matvec
    {A|C|T|V4}, V4; A, A; A, V4, O3; A, V3
vecmat
    {V3|C.T}, {A|C|V3}; V4, A
"""

_REDUCTION_CASES = """
sum prod max min all any mean var std argmax argmin cumsum cumprod ptp count_nonzero median average
nansum nanprod nanmax nanmin nanmean nanvar nanstd nanargmax nanargmin nancumsum nancumprod nanmedian
    X; {Y|Z}, 0; {T|E|W}, axis=-1; T, {(0, 2)|()|3|(0, 0)}; {T|N}, {None|1}, keepdims=True; A[A > 0]
amax amin
    A, 1
sum prod mean var std nansum nanprod nanmean nanvar nanstd
    {A|I|N|B}, 0, {'f4'|complex}; {I|U}, dtype='i1'; N, 0, None, O4; I, out=O0; A, 0, out=OI[0]; A, out=O
    {N|I|F|C}, {None|1}, where={B|B[0]}; A, where=False; A, where=I; A, 1, where=B, keepdims=True
sum prod max min nansum nanprod nanmax nanmin
    {N|I|E|U}, {None|0}, initial=2; I, initial=2.5; N, 1, initial=0, where=B; A, where=B; N, initial=np.nan
max min all any argmax argmin ptp median nanmax nanargmax nanmedian
    {A|I}, 0, out=OI[0]; A, 0, O4
all any
    B, {None|0}, where=A > 0
var std nanvar nanstd
    {N|I|C|H}, 0, ddof={1|3|4|0.5}; A, correction=1; A, ddof=1, correction=1; N, 1, mean=V3[:, None]; F, mean=0.5
cumsum cumprod nancumsum nancumprod cumulative_sum cumulative_prod
    {N|U}, axis=1, dtype={'f4'|complex}; A, axis=0, out=O
cumulative_sum cumulative_prod
    {V|J|Z|A|E1}; {Y|U}, axis=0, include_initial={False|True}
average
    {A|I|F|C|N|B}, 1, {P|J4|P.astype('f4')}; A, {None|0}, {None|P}, True; A, weights=V4; A, 0, V4; A, weights=0 * P
    T, (2, 1), P.T, keepdims=True; A, 1, V4, True, keepdims=True; I, 0, returned=True; V3, weights=[1, 2, 3]
quantile nanquantile
    X, 0.3; {A|I|F|N|E}, {[0, 0.5, 1]|V3 * 0 + 0.25|[[0.1], [0.9]]|1|[0, 1]}, 0; T, 0.5, (0, 2), keepdims=True
    {V|N|J}, [0, 0.1, 0.25, 0.5, 0.8, 1], -1, method=METHOD; {F|U}, 0.4, method=METHOD; B, 0.5, method='lower'
    A, {1.5|-0.1|np.nan|[]}; A, 0.5, 0, O4; A, 0.5, method='mean'; F, np.float32(0.3); F, np.float64(0.3)
    {A|N|I}, {0.3|[0, 0.5, 1]}, 1, method='inverted_cdf', weights={P|J4}; A, 0.5, weights=P
    A, 0.5, method='inverted_cdf', weights={P|-P|0 * P}
percentile nanpercentile
    {Y|H}, {30|[0, 50, 100]|J4}, 1; A, 101; N, q=12.5, keepdims=True; I, 50, method=METHOD
cov corrcoef
    {Y|V|T|Z|H}; {A|V4}, {A2|V4}; {A|A[:1]|V}, rowvar=False; A, {A2|V3|A[:1]}, False; A, dtype='f4'
cov
    A, bias=True; A, ddof={0|2|5|0.5}; {A|C|F}, fweights=J4; A, aweights={P[0]|V3|-P[0]}; A, fweights=P[0]
    A, None, True, False, 2, J4, P[0]; F, aweights=P[0], dtype='f4'
histogram histogram_bin_edges
    {A|B|I|U|H|F|N|W|E|Z|T}; {A|I|F|N|E}, 4, {(-1, 1)|(0.5, 0.5)|(0, 9)}; A, {0|2.5|[1, 0]|[[0, 1]]}; A, 3, (1, 0)
    {A|I|W}, {[-1, 0, 0, 2]|np.sort(V)|range(5)}; {A|I}, '{auto|fd|doane|scott|stone|rice|sturges|sqrt|other}'
    A, 'auto', (0, 1); A, 3, weights={P|I|C|F|V}; A, 'auto', weights=P; A, 3, (0, np.inf); A, 4, (A.min(), A.max())
    np.arange(101, like=A) / 10, {100|30|7}; np.arange(50, like=A).astype('f4') * 0.1, 49; A, 5, (-1e-9, 1e-9)
    {V * V|J|H|V * 0|V[:2]|E1}, '{auto|fd|doane|scott|stone}', {None|(0, 2)}; 1 + V * 1e-16; (V * 9).round(), {18|36}
histogram
    {A|I|F|E}, {3|[-1, 0, 2]}, density=True; A, 3, None, True, P
histogram2d
    {V|J}, V[::-1], {3|(2, 3)|[-1, 0, 1]|([-1, 0, 1], 2)}; V, J, 2, [(-1, 1), (0, 5)], True, abs(V); V, V3; E1, E1
histogramdd
    {A|I|F|V|E|[V, J]}, 2; A.T, (1, 2, 3), density=True; A.T, 2, [(0, 1), None, (-1, 1)], weights=V4; A, (2, 2); N
bincount
    {J|U[0]|B[0]|J[:0]|V|I|-J|E1}; J, {V|J|V3|C[0]}; {J|J[:0]}, minlength={12|-1}
digitize
    {A|I|W|E|K|C}, {[-1, 0, 0, 2]|[2, 0, -1]|[]}, {False|True}; A, {V|A}; 0.5, np.sort(V)
"""

_SHAPE_CASES = """
shape ndim size ravel transpose squeeze flip fliplr flipud rot90 atleast_1d atleast_2d atleast_3d matrix_transpose
linalg.matrix_transpose diagonal linalg.diagonal trace linalg.trace diag diagflat tril triu unstack copy
    {A|B|U|E|Z|K|V|T|A.T}
size
    T, {1|-1|3}
reshape
    {A|A.T|A[:, ::2]}, {-1|(2, -1)|[3, -1, 1]|5}; {A|A.T}, (2, 6), '{F|A|K}'; {A|A.T}, 12, copy={True|False}
    {Z|K}, {1|()}
ravel
    {T|T.T|T[:, ::-1]|T.swapaxes(0, 1)}, '{C|F|A|K}'
transpose permute_dims
    T, {(1, 0, 2)|[-1, 0, 1]|(0, 0, 1)|(0, 1)|(0, 1, 3)}
swapaxes moveaxis rollaxis
    T, {0|-1}, {0|1|-1|3|4}
moveaxis
    T, (0, 1), {(2, 0)|(1, 1)|2}
expand_dims
    {A|Z|K}, {0|-1|(0, 2)|3|()}
squeeze
    A[None, :, None, :1], {None|0|(0, -1)|1|5}
flip
    T, {1|(0, -1)|3}
rot90
    T, {0|2|3|-1}, {(0, 1)|(2, 0)|(1, 1)}
atleast_1d atleast_2d atleast_3d broadcast_arrays
    A, {V4|2|[1, 2]}; $()
broadcast_to resize
    {V4|Z|K|E1}, {(3, 4)|4|()|(0, 4)|(2, 5)|-1}
diagonal trace
    T, {1|-1|9}, {0, 2|-1, 1|1, 1}
trace
    I, dtype='f4'; T, out=O4
linalg.diagonal linalg.trace
    T, offset=1
diag diagflat tril triu
    {A|V3}, {1|-2|9}
lib.stride_tricks.sliding_window_view
    {V|J|E1}, {3|7|8|0|-1}; {A|A.T|C}, {(2, 2)|2}; T, {2, 1|(2, 2), (2, 2)|(1, 3), (0, -1)|2, 3}
trim_zeros
    {np.pad(V, 2)|0 * V|E1|np.pad(I, 1)|Z}, '{fb|f|B}'; np.pad(A, 1), axis=0; V, 'x'
may_share_memory shares_memory
    A, {A|A.T|A2|A[1]|A[:0]}
shares_memory
    V[::2], V[{1|2}::2]
concatenate concat stack vstack row_stack hstack dstack column_stack block
    [{A|B|C|U}, {I|F}]; [{V|Z|K|T|E}] * 2; [A, V4]; [A, V3]; [V3, [1, 2, 3]]; []; A; [V3]; [K, 1]; (V3, V3)
concatenate stack
    (A, I), {1|-1|None|3}; (A, I), dtype={'f4'|int}; (A, I), dtype=int, casting='unsafe'; [V4] * 3, out=O
concatenate
    (A[:1], I[1:]), 0, {O|OI}; (A, 1, V), None; (U, 1), None; (F, 1.5), None
vstack hstack
    (I, I), dtype='f4'; (x for x in A)
block
    [[A, I], [F, B]]; [[A], [V4]]; [[[V]], [[V]]]; [[A], A]; [[1, K], [2, 3]]
append
    {A|I|E|Z}, {V|1|[1.5]|[]}; A, I, {0|1}; A, V4, 0
split array_split
    {A|V|E}, {1|2|3|0|[1, 2]|[2, 1, 9]|[-1]|[]|J4}; A, 2, {1|2}
hsplit vsplit dsplit
    {T|A|V4|Z}, {2|[1]}
unstack
    T, axis={1|-1|3}
tile
    {A|V|Z|E}, {2|(2, 1)|(1, 2, 2)|0|()|-1}
repeat
    {A|Z|E}, {2|0|[2]|-1|True}; A, {J4|[1, 0, 2, 1]|B[0]|[1, 2]|2|J4[0]|2.0}, 1
roll
    {A|E|Z|V}, {1|-5|(1, 2)}; A, {1|(1, 2)}, {0|(0, 1)|(1, 1)|2}; A, J4[0]
delete
    {A|V}, {1|-1|20|[0, 2, 2]|slice(1, None, 2)|[]|J4|J4[0]|[0.5]}; A, {0|B[0]|[0, 3]|B[0, :2]}, 1
insert
    V, {1|-1|7|9|[1]|[1, 1, 5]|slice(0, 6, 2)|[]|[[1]]}, {9|V3}; A, {1|[1]|[0, 2]}, {9|V3|V3[:, None]}, 1; I, 2, 2.5
    V4, {J4|B[0]}, 9
pad
    {A|I|V|E}, {2|(1, 9)}, '{constant|edge|linear_ramp|maximum|mean|median|minimum|reflect|symmetric|wrap}'
    {B|U|H|C|N|Z|A[:1]}, 2, '{constant|linear_ramp|mean|reflect}'
    A, {0|((1, 0), (0, 2))|[[1], [2]]|-1|1.5|(1, 2, 3)|J4[:2]}
    {A|I}, 1, constant_values={2.5|(1, 2)|((1, 2), (3, 4))|K}; {A|I}, 3, 'linear_ramp', end_values={5|(1, -2)}
    {A|I}, 2, '{mean|maximum}', stat_length={2|(1, 9)|0}
    {A|I|V|A[:1]}, {2|(9, 14)}, '{reflect|symmetric}', reflect_type='odd'
    A, 1, 'other'; A, 1, 'edge', constant_values=1; $(A, 1, 'empty')[1:-1, 1:-1]; A, dict([(-1, (1, 2))])
"""

_INDEXING_CASES = """
take
    {A|B|E|Z}, {0|[0, -1]|J4|[]|[[0], [0]]|99|V}; A, {[5, -7]|I|B[0]|2}, 1, mode='{raise|wrap|clip}'; A, [0, 1, 2], 0, O
take_along_axis
    {A|C}, {I % 3|I[:1] % 3|J4|A|I + 9}, {0|-1}; A, J4, None; A, I % 4
put
    {A|I|A.T}, {[0, 5]|J4|2|[]|99}, {9.5|V3|[]}; A, [-20, 20], [1, 2], '{wrap|clip}'; A, I % 2, 1
put_along_axis
    {A|I}, np.argsort(A)[:, :2], {9|V3[:, None]}, 1; A, J4, 9, {None|0}
putmask place
    {A|I|A.T}, {B|I|B[0]}, {9|[1, 2, 3, 4, 5]|J4|[]}
copyto
    {A|I|U}, {V4|1|1.5|300|V3|J4[None, None]}; I, A, 'unsafe'; A, {I|0}, where={B|B[0]|False}
fill_diagonal
    {A|I|A.T|T[:, :2, :2]|T|V|E}, {9|[1, 2]}; A.reshape(6, 2), V3, True
where
    {B|I|E|Z}; {B|I|B[0]|True}, {A, I|1, 2.5|F, 0|U, 1|C, V4}; B, A; K > 0, 1, 2; B, V3, 0
nonzero flatnonzero argwhere
    X
compress
    {B[0]|[0, 1]|[]|J|[0] * 9|B}, A, {None|1}; [1, 1, 1], A, 0, O
extract
    {B|I|B[0]}, {A|V}
select
    [B, A > 0], {[A, I]|[1, 2]|[F, 2.5]|[U, U]|[V4, [1, 2, 3, 4]]|[A]}; [B], [I], {2.5|A}; [I], [A]; [], []
    [K > 0], [1]
choose
    I % 2, {[A, I]|[1, 2]|T|[F, 0.5]}; I, [A, V4, 0], mode='{raise|wrap|clip}'; B, [A, I], O; J[0] * 0, [1, 2]
    A, [1, 2]
piecewise
    Z, [B[0, 0]], [1, 2]; A, {[A < 0, A > 1]|[A < 0]}, [lambda x: -x, 2]; V, V < 0, [1, 2]; A, [B], [1, 2, 3]
    A, [B], [lambda x, k: x * k], 3; K, [K > 0], [1, 2]
tril_indices triu_indices
    {3|0}; 3, {1|-1}, {None|5}
tril_indices_from triu_indices_from diag_indices_from
    {A|Q|V|T}
diag_indices
    3; 2, 3
mask_indices
    3, np.triu, {0|1}
ix_
    J4, {[0, 1]|B[0]|[]|I}
unravel_index
    {J|J[0]|5|U[:, :0]|[99]|V|I % 4}, (3, 4), '{C|F}'; J, 12
ravel_multi_index
    {(J4, J4)|I[:2]|(J[0], 1)|(J4,)|(V4, V4)}, (4, 5), '{raise|wrap|clip}'; (J4, 1), (4, 5), ('wrap', 'clip'), 'F'
sort sort_complex
    X
sort
    {A|N}, {0|None|2}; A, kind='{stable|heapsort|other}'; A, stable=True; A, order='x'
argsort
    X, stable=True; A, {0|None|2}; I, kind='stable'
lexsort
    {(J, J % 2)|I|[V]|T|J|(V, V3)|()|E.T}; (I, B), 0
partition
    $({A|I|N|C|V}, 1)[..., 1]; V, 9; np.sort($({A|I|N}, 1)[:, 2:]); V3, [0, 1]; A, (0, 1), 0; E, 0; $(A, 5, None)[5]
argpartition
    V3, [0, 1]; A, (0, 1), 0; $(A, 5, None)[5]; E, 0; V, {9|1.5}
searchsorted
    np.sort({V|J}), {A|I|W|K|2|[0, 1]|E}, '{left|right}'; V, A, sorter=np.argsort(V); A, 1; V, 1, 'other'; E1, V
unique
    X; {I|N|E|Z|B}, {True|False, True|False, False, True|True, True, True}; N, equal_nan=False
    {I % 2|B|E|J|T > 0|N}, True, True, True, {0|-1}; I, axis=2; N + 0j, return_counts=True
unique_all unique_counts unique_inverse
    {I|B|A|E|Z|C}
unique_values
    np.sort($({I|B|N|E}))
isin
    {I|A|N|B|E|Z|2}, {J|[1, 2]|N|E1|3}; I, J, invert=True; I, J, kind='{table|sort|other}'; I, range(3)
union1d intersect1d setxor1d setdiff1d
    {I|N|B|E1|U}, {J|N|[1, 2]|E1}
intersect1d setxor1d setdiff1d
    np.unique(I), np.unique(J), True
intersect1d
    I, J, return_indices=True
"""

_CREATION_CASES = """
array asarray asanyarray ascontiguousarray asfortranarray asarray_chkfinite require
    {A|A.T|W|Z|K|E|2|[]|[[1, 2.5]]|range(3)|[V3, V3]|[K, 1]|[[1], [1, 2]]|A.T.flat}; {A|I|[1, 2]|K}, {'f4'|float|bool}
array asarray
    {A|A.T}, copy={True|False|None}; A, 'f4', copy=False; [1], copy=False; A.T, order='C'; [1], like=A; [300], 'u1'
array
    {V|K|A}, ndmin=2
require
    {A|A.T|np.broadcast_to(V, (2, 7))}, None, {'C'|['F', 'W']|'O'|'CF'}
astype
    {A|K|Z}, {int|float}; A, float, copy=False
from_dlpack
    numpy.ones(3)
zeros ones
    {3|(2, 3)|()|0|-1|2.0|J4|[J[1], 2]}; 2, {int|bool|'c8'|None}; (2, 3), order='F'; 2, like=A; 2, device='cpu'
empty
    $((2, 3), 'i2').shape; 0
full
    (3, 4), {1|2.5|True|1j|V4|K|[1, 2, 3, 4]|V3}; {2|()}, {2.5|K|-1}, {int|'u1'|'f4'}
zeros_like ones_like
    X; A, {int|shape=2|shape=()}; [1, 2]; 2.5; A[A > 0]
empty_like
    E; $(I, shape=(2, 2)).dtype
full_like
    {A|I|B|Z}, {2.5|K|V4}; I, 2.5, float; A, 1, shape=(2,); I, np.nan, 'f4'
eye tri
    {3|0|-1}; 3, {4|None}, {1|-1|9}; 2, dtype={int|bool}; 2, like=A
identity
    {3|0}; 2, int
arange
    {5|0|-1|2.5|J[1]|True|numpy.float32(3)|numpy.uint8(3)}; 1, {5|2.5}; 5, 0, {-2|-0.5|0}; 0, 1, 0.1
    3, dtype={'f4'|'u1'|complex}
    stop=3; 1, stop=4, step=2; 0, 5, 2, float; 0.5, 4, dtype=int; $()
linspace logspace geomspace
    {1|K * K|P[0]|[1, 2]|1j|P.astype('f4')|numpy.float32(2)|J[1] + 1}, 3, {4|1|0}; 1, 3; 1, 3, {-1|2.5}
    {1|P[0]}, 3, 4, False
    {1|P[0]}, 3.3, 4, dtype={int|'f4'}; P, 2, 3, axis={1|-1}; -1, -8, 4; 0, 1, 3
linspace
    {1|V3}, 3, {4|1}, {True|False}, True; V3, V3, 3; -3, 3, 5, dtype=int
logspace
    0, {2|V3}, 3, base={2|P[:, 0]}; 0, 1, 3, base=P[0], axis=-1
meshgrid
    V3, J4; V3; $(); V3, J4, [1, 2], indexing='{xy|ij|x}', sparse={False|True}; A, K
indices
    {(2, 3)|()|(0, 2)}, sparse={False|True}; [2], float
fromfunction
    lambda i, j: i * 2 + j, (2, 3), dtype={int|float}; lambda i, k: i + k, (3,), k=2
vander
    {V3|J4|F[0]|B[0]|C[0]|E1|A}; V3, {0|1|5}, {False|True}
bartlett blackman hamming hanning
    {0|1|2|7|-1|4.0}
kaiser
    {0|1|6}, {0|5.5}
mgrid ogrid
    $[{:3|1:2:0.25|0:1:3j|:2, :3|:2, 0:1:3j|:2,|0:1:1j}]
r_ c_
    $[{V3, V3|1:4, J[:3]|0:1:3j|1, 2.5|F, F|A, I|K, 1|V3|'0,2', V3, V3|'1,2,0', V3, V3|'-1', A, A|[1, 2], [3, 4]}]
r_
    $[{U[0], 1|F[0], 0, 2.5}]
can_cast
    {A|I}, 'f4', '{safe|same_kind}'
result_type common_type
    {F|I|C}, {F|H}
min_scalar_type isscalar iscomplexobj isrealobj
    {A|C|K|Z|3|[1j]}
isfortran
    {A|A.T|V}
array2string array_repr array_str
    A
format_float_positional format_float_scientific
    K, 3
frombuffer
    b'abcd', 'u1'
fromiter
    range(3), float
fromstring
    '1 2', sep=' '
loadtxt genfromtxt
    ['1 2', '3 4'], unpack={False|True}
vectorize
    $(lambda x, y: x if x > y else 0.0)(A, {V4|0})
apply_along_axis
    {np.sum|np.sort|np.diag|lambda x: 1}, {0|-1}, T[:, :2]; np.sum, 1, E; np.roll, 0, A, 1
apply_over_axes
    np.sum, T, {0|(0, 2)}
"""

_MATH_CASES = """
round around fix real imag angle real_if_close iscomplex isreal isposinf isneginf nan_to_num sinc i0
    X; 2.5
round
    {A * 99|I * 7|F|C|W|K|B|U}, {1|-1}; A, 1, O; I, 0, OI; H * 99, 3
fix isposinf
    W, O
angle
    C, True
real_if_close
    A + {1e-15j|1e-3j}, {100|0.1}
nan_to_num
    {W|W.astype('f4')|W + 1j|I|Z}, {True|False}, 1, 2, -3; W, nan=V4
clip
    X, 0, 1; {A|I|U}, {None, 1|0, None|None, None|-0.5, 0.5|V4, 2|2, 1|-300, 300|np.nan, 1}; A, 0, 1, {O|A|OI}; A, 0
    A, {min=0|max=I|0, 1, min=0}; A; 2, V4, 3; I, 0, 1, dtype='f4'; A, 0, 1, out=O, where=B
    I, 0.5, 2, OI, casting='unsafe'
isclose allclose
    {A, A + 1e-9|A, A2|I, I|B, B|U, U[0]|W, W|C, C|E, E|F, 0.5|1, I|K, K|1, 1.0|A, V3|W, np.inf|H, H}
    W, W, equal_nan=True
    A, A2, {0.5|0, 1|P, P}; W, np.nan, equal_nan=True
array_equal array_equiv
    {A, A|A, A2|A, V3|I, I * 1.0|W, W|E, E|A * 0, 0|V4 * 0, A * 0|J4, J4.tolist()|A, None|A, 'a'}
array_equal
    W, W, True
packbits
    {B|I|A|E > 0|J[0]}; B, {0|-1}, '{big|little}'
unpackbits
    {U|I|U[:0]}; U, {0|1}, {None|5|-3|40|-99}, '{big|little}'
diff
    X; {A|B}, {0|2|9|-1}, 0; {A|U}, prepend={0|A[:, :1]|V3}; I, 1, 0, 1, 2.5
ediff1d
    X; {V|J}, {1|[1, 2]|V3}, {None|0}
gradient
    X; {A|I|F|C}, {2|0.5, 2|K|V3, P[0].cumsum()|1, 2, 3|V3|V4, V4}; {V|J|W[0]}, edge_order={2|3}; T, axis={1|(0, -1)}
    {V|V.astype('f4')}, {V.cumsum()|J.cumsum() + np.arange(7, like=J)|[0, 1, 3, 4, 7, 8, 9]}, edge_order={1|2}
    {N|W}, {[0, 2, 4, 6]|np.arange(4.0, like=N)}, axis=1, edge_order={1|2}; A[:1]; T, edge_order=2
trapezoid
    X; {A|I|F}, {V4|A2|[1, 2, 4, 8]|V3}; A, dx=0.5, axis=0; A, V3, axis=0
convolve correlate
    {V, V3|V3, V|V, V4|V4, V|J, J4|C[0], C[1, :2]|C[1, :2], C[0]}, '{full|same|valid}'
    {B[0], B[1]|U[0], U[1]|F[0], 2|W[0], V3}, '{full|same|valid}'
    V, [1, 2]; V, E1; A, V; V, V, 'other'; H[0], H[1]
interp
    {A|I|W|K|E|0.5|C}, np.sort(V), {V|J|V * 1j}; A, [0, 1], [2, 3], {-1, 9|K|period=1.5|period=0}; A, V, V3; A, [], []
unwrap
    {A * 9|I|F * 9|E|N|Z}; {A * 9|I}, {axis=0|period=4|4}
dot inner vdot outer kron
    {A|B|I|H|C|W|V4|K|Z|2|T}, {V4|A|A.T|2}; E, E.T; E.T, E; T, T.mT; B, B.T; C, C; U, U.T; F, 2.5; [1, 2, 3], V3
dot
    A, Q, {O|OF}
outer
    V3, V4, O
linalg.outer
    {V3|A}, J4
tensordot
    T, {A|I}; T, Q, 1; V3, J4, 0; T, A, {([1, 2], [0, 1])|(1, 0)|([2], [0])|[[-1], [-1]]|3}; K, K, 0
linalg.tensordot
    T, A; T, Q, axes=1
cross linalg.cross
    {A.T|I.T|C.T|V3|E|U.T}, {V3|J[:3]|[1, 0, 0]}; A, I, axis=0; A, A; U.T, U.T[::-1]
cross
    A, A.T, 0, 1, {0|-1}; {V[:2]|A[:2].T}, {V3|V3[:2]}
einsum
    '{ij|ji|ij->|ij->j|...j->...|i...|ij->ji|ii|ijk|ij->k|ij->ii|i1}', {A|B|U|E}; '{ii|ii->i}', {Q|Q > 0}; '', Z
    '->', K
    '{ij,kj|ij,ij|ij,ij->ij|ij,ij->i|ij,kl|ij,kj->jik|...j,...j|ij,ij->j|ij,jk|Ba,Ca}', PAIR
    '{bij,bkj->bik|bij,bij->b|...ij,...kj|bij,cij->cb|bij,bkl->bijkl}', T, T; '...j,j', T, V4; ',ij', {2|K}, A
    'ij,jk,kl,l', A, Q, S, V4, optimize={False|True|'optimal'}; 'iij->j', T[:, :2]; 'i,i,i', V, V, J; 'i,i', V
    A, [0, 1], Q, [1, 2]; T, [..., 0], [0, ...]; 'ij,jk', A, Q, out={O|OI}; 'ij,j', I, J4, dtype={float|'i1'}
    'ij,j', A, V4, dtype='f4', casting='same_kind'; 'ij,j->i', A[:, :1], V4
einsum_path
    $('ij,jk,k', A, Q, V4)[0]
polyval
    {V3|J4|[1, 2]|E1|A}, {V4|J4|2|K|C|F[0]}; F[0], 2.5
polyadd polysub polymul polydiv
    {V|J|[0, 1, 2]|C[0]|2}, {V3|[1, 2]}
polyder polyint
    {V|J|F[0]|E1}, {0|1|2|-1}
polyint
    V3, 2, {1|[1, 2]|V3}; V3, 3, [1, 2]
poly
    {V3|J4|Q|C[0]|E1|A|[1j, -1j]|F[0]}
roots
    np.sort($({V|J4|[1, -3, 2]|[0, 1, 1, 0]|C[0]|E1|[0]|[2]|A|F[0]}))
polyfit
    V, {V * V * V|J|np.outer(V, V3)}, 2, {full=False|full=True|cov=True|cov='unscaled'|w=abs(V)}; V, V3, 1; V, V, -1
    J, V, 1; F[0], F[1], 1; V4, C[0], 1; V3, V3, 2, cov=True
linalg.det linalg.slogdet linalg.inv linalg.cholesky linalg.eigvalsh linalg.svdvals linalg.pinv linalg.cond
linalg.matrix_rank linalg.matrix_norm linalg.vector_norm linalg.norm
    {S|Q|S.astype('f4')|S.astype(int)|S + 0j|S.astype('f2')|SS|A|V|S[:0, :0]|SS[:0]|S * 0|S > 2}
linalg.norm linalg.vector_norm
    {Z|W|C|U|T}; {V|J|C[0]|E1|W[0]}, ord={1|2|0|-1|3|0.5|np.inf|-np.inf|'fro'}
    T, axis={1|(0, 2)|(0, 1, 2)|3}, keepdims=True
linalg.norm linalg.matrix_norm
    {A|C|I|F|T}, ord={1|2|-1|-2|np.inf|-np.inf|'fro'|'nuc'|3}; A, keepdims=True
linalg.norm
    T, {1|np.inf|2}, {(2, 0)|-1}, {False|True}
linalg.cholesky
    S, upper=True
linalg.eigvalsh
    {Q|Q + 1j * Q.T}, '{U|l|x}'
linalg.eigh
    $({S|Q|SS|A|S.astype('f4')}, '{L|U}').eigenvalues; abs($(Q + 1j * Q.T, 'U')[1]); S[:0, :0]
linalg.eig linalg.eigvals
    {S|Q|Q + 0j|Q.astype('f4')|SS|A|S[:0, :0]|Q * np.nan}
linalg.qr
    {A|A.T|C|I|T|V|E}, '{reduced|complete|r}'; A, '{raw|other}'
linalg.svd
    {A|C|I|F|T|V}, compute_uv=False; [abs(x) for x in $({A|A.T|T}, False)]; [x.shape for x in $({A|E})]
    Q, compute_uv=False, hermitian=True
linalg.pinv linalg.matrix_rank
    {A|SS}, {0.5|rtol=0.5|rtol=None}; S, hermitian=True; A, 0.5, rtol=0.5; SS, [0.1, 0.9]
linalg.cond
    {Q|SS|S * 0|A|Q + 1j}, {1|-2|'fro'|np.inf}
linalg.solve
    {Q|SS|S.astype('f4')|A|S * 0}, {V4|A.T|J4|C.T|V3}
linalg.lstsq
    {A.T|I.T|F.T|C.T|Q|A.T * 0|A.T[:, [0, 0]]}, {V4|F[0]|Q}; A, V3; A.T, V4, {0.5|-1}; A, V4; V, V; E, E1; E.T, V3
    A.T, Q[:, :0]
linalg.matrix_power
    {Q|SS|I[:, :3]|A|B[:, :3]}, {0|1|3|-2|1.5}
linalg.multi_dot
    [{A|V4}, Q, S, {Q|V4}]; [A, Q]; [A]; [A, V4, Q]; [A, Q, S], out=O
linalg.tensorinv
    Q.reshape(2, 2, 4); Q.reshape(4, 2, 2), {1|0|2}
linalg.tensorsolve
    Q.reshape(4, 2, 2), V4; Q.reshape(2, 4, 2), V4, (0, 2); T, V4
fft.fft fft.ifft fft.rfft fft.irfft fft.hfft fft.ihfft
    X; A, {3|6|0}, 0; A, norm='{ortho|forward|other}'; A, axis=2
fft.fft2 fft.ifft2 fft.rfft2 fft.irfft2 fft.fftn fft.ifftn fft.rfftn fft.irfftn
    {Y|T|V}; T, {(2, 5)|(-1, 3)|None|(2,)}, (2, 0); T, norm='ortho'; T, axes={(1,)|(1, 1)|()}
fft.fft fft.fft2
    A, out={C|O}
fft.fftshift fft.ifftshift
    {V|I|T|E}; T, {1|(0, 2)}
fft.fftfreq fft.rfftfreq
    {4|5|1|2.5}; 5, {0.1|K}
"""

_METHOD_CASES = """
.shape .ndim .size .dtype .itemsize .nbytes .strides .T .mT .real .imag
    {A|C|U|Z|K|V|T.T|T[:, ::2]}$
.base
    A[1:]$ is A; (A + 1)$
.flags
    [{A|A.T|A[:, ::2]|V|np.broadcast_to(V, (2, 7))}$[key] for key in ('C', 'F', 'W', 'C_CONTIGUOUS', 'FNC', 'FORC')]
.flat
    {A|A.T}$[{3|-1|2:9:2|[1, 2]|J4|...|99|B.ravel()}]; list(I.T$); len(A$)
    {A|A.T}$.__setitem__({3|slice(1, 9)|J4}, {1|[1, 2]})
    setattr(A, '$'[1:], V3); (A$ == 0); next(A$)
.shape .real .imag
    setattr({A|C}, '$'[1:], {(4, 3)|2})
.all .any .argmax .argmin .cumprod .cumsum .max .mean .min .prod .std .sum .var .argsort .squeeze
    {A|Z|K|E}$(); T$({1|axis=-1})
.conj .conjugate .copy .diagonal .flatten .ravel .nonzero .round .trace .transpose .tolist .tobytes .byteswap
.item .view .sort .clip
    {A|C|U|B|Z|K|E|T.T}$()
.copy .flatten .ravel .tobytes
    {A|A.T}$('{C|F|A|K}')
.astype
    {A|I|B|K|Z}$({int|'f2'|bool|complex|float}); A$(float, copy=False); A$('f4', casting='{safe|same_kind}')
.reshape .transpose
    A$({4, 3|(2, 6)|1, 0|(1, 0)|-1|[1, 0]})
.reshape
    A$(4, 3, order='F'); A$(); Z$(())
.view
    {A|A.T|Z|K}$({'i8'|'u1'|complex}); I$(A.dtype)
.item
    A$({3|-1|(1, 2)|1, 2|99}); A[:1, :1]$()
.fill
    {A|I|A.T[0]|Z}$({2.5|K|V4})
.sort
    {A|A.T}$({0|axis=-1, kind='stable'|None})
.partition .argpartition
    A$((0, 1), 0)
.resize
    (lambda x: (x$({(2, 6)|2, 2|20}, refcheck=False), x))(A + 1)
.byteswap
    I$(True)
.clip
    A$({0|0, 1|max=0|0, 1, O})
.choose
    (I % 2)$([A, F]); (I % 2)$(A, F)
.compress
    A$([1, 0, 1], 0)
.dot
    A$(V4)
.put
    A$([0, 1], 9)
.repeat .take
    A$({2|2, 1|J4, axis=1})
.round
    A$(1); K$(1); K.__round__(1) + K$(); K.__round__() + K$()
.searchsorted
    np.sort(V)$(A, 'right')
.swapaxes
    T$(0, 2)
.dumps
    pickle.loads(A$()).tolist()
.device .to_device
    A.to_device(A.device).shape if A$ else 0
.__divmod__ .__rdivmod__ .__pow__ .__rpow__ .__floordiv__ .__mod__ .__contains__ .__imul__ .__ifloordiv__
    {A|I|U}$({2|J4 + 1})
"""


# The calls in which Farside is known to differ, by patterns.
DIFFERENCES = {
    "it does what NumPy refuses": r"""
        ,\ 2,\ casting='equiv' | arg(max|min)\(A,\ 0,\ O4 | (std|nanmean|nanvar)\(A,\ 0,\ out=OI | average\(E,\ axis
        | nanquantile.*weights=(J4|0) | bincount\(E1 | gradient\(B | correlate\(F\[0\],\ 2 | B.clip
        | setitem__\(3,\ \[""",
    "it refuses with another class of error": r"""
        accumulate\(Z | at\(V,\ \[9 | aweights=V3 | J,\ C\[0\]\) | tri[lu]\([ZK] | delete\(A,\ B\[0,\ :2 | K.mT
        | arange\(5,\ 0,\ 0 | rfft.*axes=\(\)""",
    "it refuses what NumPy does": r"matmul.*axes= | 'raw' | rfft.*axes=\(1,\ 1 | repeat\(E,\ -1",
    "it gives another dtype": r"concatenate\(\([UF],\ 1 | (irfft|hfft)\(H",
    "it keeps the axis of q for an empty result": r"nanpercentile\(E,\ [J\[]",
    "it gives a copy": r"matrix_power.*,\ 1\)$",
    "it gives a scalar for an array with no dimensions": r"""
        quantile\(A,\ 0.5,\ method='inverted_cdf',\ weights=P | polyval\(E1""",
}
_DIFFERENT = re.compile("|".join(DIFFERENCES.values()), re.VERBOSE)


def _expanded(text):
    if not (found := re.search(r"\{([^{}]*)\}", text)):
        return [text]
    return [
        call for own in found[1].split("|") for call in _expanded(text[: found.start()] + own + text[found.end() :])
    ]


def _parsed(table):
    table = table.replace("UNARY", UNARY).replace("BINARY", BINARY).replace("METHOD", METHOD).replace("PAIR", PAIR)
    table = re.sub(r"\b[XY]\b", lambda found: GROUPS[found[0]], table.replace("{Y|", GROUPS["Y"][:-1] + "|"))
    cases = {}
    for names, calls in re.findall(r"((?:^\S.*\n)+)((?:^ .*\n)+)", table, re.MULTILINE):
        calls = [call for own in re.split(r"[;\n]", calls.strip()) for call in _expanded(own.strip())]
        for name in names.split():
            spelt = name if name.startswith(".") else f"np.{name}"
            whole = [(x if "$" in x else f"$({x})").replace("$", spelt) for x in calls]
            cases.setdefault(name, []).extend(x for x in whole if not _DIFFERENT.search(x))
    return cases


# By name. That of a method or an attribute begins with a dot.
CASES = _parsed(
    _UFUNC_CASES + _REDUCTION_CASES + _SHAPE_CASES + _INDEXING_CASES + _CREATION_CASES + _MATH_CASES + _METHOD_CASES
)
# Those that are composed of ops, so that they trace, have gradients and do not gather.
COMPOSED = """
    einsum dot outer concatenate stack vstack hstack dstack column_stack block pad gradient convolve average cov median
    lib.stride_tricks.sliding_window_view quantile percentile histogram bincount unique isin allclose linalg.norm
    linalg.lstsq
""".split()  # noqa: SIM905
COMPOSED += [name for name in CASES if name.startswith("nan") and name != "nan_to_num"]
