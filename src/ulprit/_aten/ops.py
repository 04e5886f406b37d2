"""How each ATen op rounds. Schemas and tags do not say, so the primitives are listed by name.

An op that is not listed is opened into its formula (see `fused`), or else is OPAQUE.
"""

from enum import Enum, auto


class Kind(Enum):
    MOVE = auto()  # copies values
    CAST = auto()
    BITS = auto()  # reads a storage as another dtype
    EMPTY = auto()  # gives memory that was never written
    ESCAPE = auto()  # hands a value to Python
    ARITHMETIC = auto()  # correctly rounded
    LIBRARY = auto()  # a few ULPs off in float32
    KINK = auto()  # continuous, but flat on one side
    JUMP = auto()  # a small change of input can change the result by a whole step
    SELECT = auto()  # picks elements by rank, and gives their indices
    SUM = auto()
    SCAN = auto()
    PRODUCT = auto()
    MATMUL = auto()
    LINEAR = auto()  # other sums, linear in each float argument
    FFT = auto()
    OPAQUE = auto()


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Functions that are computed through an exponential or a series, which costs an ULP of the argument.
SENSITIVE = _names("""
    exp exp2 expm1 sigmoid sinh cosh erfc erfinv pow lgamma digamma polygamma igamma igammac i0 polar sinc""")
# Their results are defined only up to a sign, a phase or an order.
AMBIGUOUS = _names("""
    _linalg_svd _linalg_eigh linalg_eig _linalg_eigvals linalg_eigvals linalg_qr geqrf""")
# They speak of the format itself, so float64 would give another answer.
OF_THE_FORMAT = _names("nextafter")
# The shape of their result depends on the values.
SHAPED_BY_DATA = _names("""
    nonzero masked_select _unique _unique2 unique_dim unique_consecutive unique_dim_consecutive bincount
    repeat_interleave""")
CONVOLUTIONS = _names("convolution _convolution convolution_backward conv_tbc _trilinear")

_LISTS = {
    Kind.MOVE: """
        clone cat stack index _unsafe_index index_select gather take embedding masked_select masked_fill
        masked_scatter where flip roll rot90 repeat tril triu diag_embed constant_pad_nd neg abs copysign
        reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
        replication_pad3d index_copy index_fill index_put _index_put_impl _unsafe_index_put scatter put
        slice_scatter select_scatter diagonal_scatter as_strided_scatter slice_backward select_backward
        diagonal_backward im2col pixel_shuffle pixel_unshuffle channel_shuffle complex conj_physical
        _conj_physical fill zero zeros ones full eye zeros_like ones_like full_like new_zeros new_ones
        new_full scalar_tensor upsample_nearest1d upsample_nearest2d upsample_nearest3d block_diag
        _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d max_unpool2d
        max_unpool3d nan_to_num""",
    Kind.CAST: "_to_copy copy",
    Kind.EMPTY: "empty empty_like empty_strided empty_permuted new_empty new_empty_strided",
    Kind.ARITHMETIC: "add sub rsub mul arange ldexp",
    Kind.LIBRARY: """
        div reciprocal sqrt rsqrt log log2 log10 log1p sin cos tan asin acos atan atan2 tanh asinh acosh
        atanh erf hypot angle """
    + " ".join(SENSITIVE),
    Kind.KINK: """
        relu clamp clamp_min clamp_max hardtanh maximum minimum fmax fmin amax amin aminmax max min median
        nanmedian""",
    Kind.JUMP: """
        round floor ceil trunc frac sign sgn heaviside remainder fmod floor_divide threshold hardshrink
        eq ne lt le gt ge isnan isinf isposinf isneginf signbit logical_and logical_or logical_xor
        logical_not all any bucketize searchsorted isin count_nonzero _local_scalar_dense
        threshold_backward hardtanh_backward frexp histc nextafter _unique _unique2 unique_dim
        unique_consecutive""",
    Kind.SELECT: """
        topk sort argmax argmin kthvalue mode cummax cummin max_pool2d_with_indices max_pool3d_with_indices
        adaptive_max_pool2d adaptive_max_pool3d""",
    Kind.SUM: "sum mean",
    Kind.SCAN: "cumsum",
    Kind.PRODUCT: "prod cumprod",
    Kind.MATMUL: "mm bmm",
    Kind.LINEAR: """
        index_add scatter_add embedding_dense_backward col2im unfold_backward avg_pool2d avg_pool3d
        _adaptive_avg_pool2d _adaptive_avg_pool3d avg_pool2d_backward avg_pool3d_backward
        _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward max_pool2d_with_indices_backward
        max_pool3d_with_indices_backward upsample_nearest1d_backward upsample_nearest2d_backward
        upsample_nearest3d_backward reflection_pad1d_backward reflection_pad2d_backward
        replication_pad1d_backward replication_pad2d_backward """
    + " ".join(CONVOLUTIONS),
}
_KINDS = {name: kind for kind, text in _LISTS.items() for name in text.split()}
_BY_REDUCTION = {
    "sum": Kind.LINEAR,
    "add": Kind.LINEAR,
    "mean": Kind.LINEAR,
    "prod": Kind.PRODUCT,
    "multiply": Kind.PRODUCT,
    "amax": Kind.MOVE,
    "amin": Kind.MOVE,
}


def base_name(name: str) -> str:
    """The name that an op shares with its in-place form."""
    return name if name.endswith("__") else name.removesuffix("_")


def is_listed(name: str) -> bool:
    return name in _KINDS


def classify(name: str, arguments: dict[str, object], complex_input: bool) -> Kind | None:
    kind = _KINDS.get(name)
    if isinstance(reduction := arguments.get("reduce"), str) and name.startswith(("scatter", "index_reduce")):
        return _BY_REDUCTION.get(reduction, Kind.OPAQUE)
    if kind is Kind.MOVE and arguments.get("accumulate"):
        return Kind.LINEAR
    if name in ("max", "min", "median", "nanmedian") and "dim" in arguments:
        return Kind.SELECT
    if name == "div" and arguments.get("rounding_mode"):
        return Kind.JUMP
    if (
        name == "pow"
        and isinstance(exponent := arguments["exponent"], (int, float))
        and exponent in (0, 1, 2)
    ):
        return Kind.ARITHMETIC
    if name in ("abs", "sgn") and complex_input:
        return Kind.LIBRARY
    if name.startswith("_fft_"):
        return Kind.FFT
    return kind
