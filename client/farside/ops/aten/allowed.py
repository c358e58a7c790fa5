"""The ATen ops that a worker runs. A name stands for all its overloads, and for its in-place form too.

They compute on their arguments and nothing else. Left out are ops that reach files or the terminal (`from_file`,
`_print`), that skip torch's checks (`_unsafe_index`), that change a storage's size, and views, which need no worker.
An op that torch composes of others needs no entry, though one saves the client time.
"""

from __future__ import annotations


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These read each element where it lies, so an expanded input costs no memory.
ELEMENTWISE = _names("""
    __ilshift__ __irshift__ __lshift__ __rshift__ _prelu_kernel _prelu_kernel_backward _to_copy abs acos acosh add
    addcdiv addcmul angle asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor ceil celu clamp clamp_max clamp_min clone complex conj_physical _conj_physical copy
    copysign cos cosh deg2rad digamma div elu elu_backward eq erf erfc erfinv exp exp2 expm1 fill floor floor_divide
    fmax fmin fmod frac frexp gcd ge gelu gelu_backward gt hardshrink hardshrink_backward hardsigmoid
    hardsigmoid_backward hardswish hardswish_backward hardtanh hardtanh_backward heaviside hypot i0 igamma igammac isinf
    isnan isneginf isposinf lcm ldexp le leaky_relu leaky_relu_backward lerp lgamma log log10 log1p log2 logaddexp
    logaddexp2 logical_and logical_not logical_or logical_xor logit logit_backward lt masked_fill maximum minimum mish
    mish_backward mul nan_to_num mvlgamma native_dropout_backward ne neg nextafter polar polygamma pow rad2deg
    reciprocal relu remainder round rsqrt rsub sgn sigmoid sigmoid_backward sign signbit silu silu_backward sin sinc
    sinh softplus softplus_backward softshrink softshrink_backward sqrt sub tan tanh tanh_backward threshold
    threshold_backward trunc where xlogy zero

    special_airy_ai special_bessel_j0 special_bessel_j1 special_bessel_y0 special_bessel_y1
    special_chebyshev_polynomial_t special_chebyshev_polynomial_u special_chebyshev_polynomial_v
    special_chebyshev_polynomial_w special_entr special_erfcx special_hermite_polynomial_h special_hermite_polynomial_he
    special_i0e special_i1 special_i1e special_laguerre_polynomial_l special_legendre_polynomial_p special_log_ndtr
    special_modified_bessel_i0 special_modified_bessel_i1 special_modified_bessel_k0 special_modified_bessel_k1
    special_ndtri special_scaled_modified_bessel_k0 special_scaled_modified_bessel_k1
    special_shifted_chebyshev_polynomial_t special_shifted_chebyshev_polynomial_u special_shifted_chebyshev_polynomial_v
    special_shifted_chebyshev_polynomial_w special_spherical_bessel_j0 special_xlog1py special_zeta
""")

_CREATION = _names("""
    arange empty empty_strided eye full linspace logspace ones range scalar_tensor tril_indices triu_indices zeros
""")

_RANDOM = _names("""
    _sample_dirichlet _standard_gamma bernoulli binomial cauchy exponential geometric log_normal multinomial
    native_dropout normal poisson rand randint randn random randperm rrelu_with_noise uniform
""")

_REDUCTIONS = _names("""
    _aminmax all amax amin aminmax any argmax argmin count_nonzero cummax cummin cumprod cumsum histc kthvalue
    linalg__powsum linalg_vector_norm logcumsumexp logsumexp max mean median min mode nanmedian nansum norm prod renorm
    sort std std_mean sum topk trace var var_mean
""")

_MOVES = _names("""
    bucketize cat channel_shuffle col2im constant_pad_nd embedding embedding_dense_backward embedding_renorm flip gather
    im2col index index_add index_copy index_fill index_put index_reduce index_select isin masked_scatter narrow_copy
    nonzero_static pixel_shuffle pixel_unshuffle put repeat roll scatter scatter_add scatter_reduce searchsorted stack
    take tril triu unfold_backward
""")

_ALGEBRA = _names("""
    _addmm_activation _cdist_backward _cdist_forward _fft_c2c _fft_c2r _fft_r2c _int_mm _linalg_det _linalg_eigh
    _linalg_eigvals _linalg_slogdet _linalg_solve_ex _linalg_svd _pdist_backward _pdist_forward addbmm addmm addmv addr
    baddbmm bmm cholesky cholesky_inverse cholesky_solve dot linalg_cholesky_ex linalg_cross linalg_eig linalg_eigvals
    linalg_householder_product linalg_inv_ex linalg_ldl_factor_ex linalg_lu linalg_lu_factor_ex linalg_lu_solve
    linalg_matrix_exp linalg_qr linalg_solve_triangular lu_unpack mm mv ormqr triangular_solve vdot
""")

_LAYERS = _names("""
    _adaptive_avg_pool2d _adaptive_avg_pool3d _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d _weight_norm_interface adaptive_max_pool2d adaptive_max_pool3d
    avg_pool2d avg_pool3d binary_cross_entropy convolution fractional_max_pool2d fractional_max_pool3d glu
    grid_sampler_2d grid_sampler_3d huber_loss max_pool2d_with_indices max_pool3d_with_indices mse_loss
    multi_margin_loss native_batch_norm native_group_norm native_layer_norm reflection_pad1d reflection_pad2d
    reflection_pad3d replication_pad1d replication_pad2d replication_pad3d smooth_l1_loss upsample_bicubic2d
    upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
""")

_OTHER_LAYERS = _names("""
    _log_softmax _log_softmax_backward_data _native_batch_norm_legit _safe_softmax _softmax _softmax_backward_data
    log_sigmoid_backward log_sigmoid_forward max_unpool2d max_unpool3d multilabel_margin_loss_backward
    multilabel_margin_loss_forward nll_loss2d_backward nll_loss2d_forward nll_loss_backward nll_loss_forward
""")

_TRAINING = _names("""
    _amp_foreach_non_finite_check_and_unscale _amp_update_scale _assert_async _fused_adagrad _fused_adam _fused_adamw
    _fused_sgd
""")

_FOREACH = _names("""
    abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min copy cos cosh div erf erfc exp expm1 floor frac lerp
    lgamma log log10 log1p log2 max maximum minimum mul neg norm pow reciprocal round rsqrt sigmoid sign sin sinh sqrt
    sub tan tanh trunc zero
""")

# The sizes of their results depend on values, or no meta kernel gives them. The client waits to hear of those.
UNSIZED = _names("""
    _ctc_loss _ctc_loss_backward _dirichlet_grad _standard_gamma_grad _unique _unique2 bincount geqrf histogram
    linalg_lstsq masked_select nonzero repeat_interleave unique_consecutive unique_dim unique_dim_consecutive
""")

# torch composes these of other ops, but the worker's torch does better with the whole. Attention is in `operators`.
WHOLE = _names("linear")

# Their later results are only for the backward pass, and each kind of device has its own idea of them.
NORMS = _names("_native_batch_norm_legit native_batch_norm native_group_norm native_layer_norm")
SAVING = NORMS | _names("_weight_norm_interface log_sigmoid_forward")

ALLOWED = frozenset().union(
    *(
        ELEMENTWISE,
        _CREATION,
        _RANDOM,
        _REDUCTIONS,
        _MOVES,
        _ALGEBRA,
        _LAYERS,
        _OTHER_LAYERS,
        _TRAINING,
        UNSIZED,
        WHOLE,
    ),
    [f"{name}_backward" for name in _LAYERS],
    [f"_foreach_{name}" for name in _FOREACH],
)


def family_of(name: str) -> str:
    """The entry that stands for an overload: `add` for `add_.Tensor`."""
    base = name.partition(".")[0]
    return base if base.endswith("__") else base.removesuffix("_")
