import itertools
import math
import subprocess
import sys
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch

import ulprit
from ulprit import formats, safe
from ulprit._values import arrays
from ulprit.safe import _storage

NAMES = ["sum", "mean", "var", "min", "max"]
FP8 = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
FORMATS = ["float16", "bfloat16", "float32", *FP8]
PYTORCH = {"sum": torch.sum, "mean": torch.mean, "var": torch.var, "min": torch.amin, "max": torch.amax}


@pytest.fixture(params=["native", "device"])
def route(request, monkeypatch):
    """The route of a GPU tensor is taken here by CPU tensors."""
    if request.param == "device":
        monkeypatch.setattr(_storage, "in_host_memory", lambda x: False)
    return request.param


def values(array):
    return arrays.as_array(array).values()


def exact(name, x, dim=None, **options):
    options |= {"ddof": 1} if name == "var" else {}
    return getattr(np, name)(values(x), axis=dim, **options)


def normal(*shape, dtype="float16", seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.transpose(2, 0, 1),
    "stepped": lambda x: x[:, 1::2, ::2],
    "cropped": lambda x: x[1:, :-3, 2:-1],
    "reversed": lambda x: x[::-1, :, ::-1],
    "broadcast": lambda x: np.broadcast_to(x[:, :1], x.shape),
    "byte-swapped": lambda x: (
        x.astype(x.dtype.newbyteorder()) if x.dtype.kind == "f" and x.itemsize > 1 else x
    ),
    "unaligned": lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_and_choice_of_axes(native_core, layout):
    dims = [None, 0, 1, -1, (0, 1), (0, 2), (1, 2)]
    for dtype in ["float16", "bfloat16", "float32", "float64", "float8_e4m3fn"]:
        x = LAYOUTS[layout](normal(3, 41, 75, dtype=dtype))
        for name, dim in itertools.product(NAMES, dims):
            got = getattr(safe, name)(x, dim, dtype="float64")
            np.testing.assert_allclose(got, exact(name, x, dim), rtol=1e-12, atol=1e-12, strict=True)


@pytest.mark.parametrize(
    "shape", [(2, 70_001), (70_001, 2), (1027, 37), (5, 4099), (515, 33), (33, 1), (2, 2)]
)
def test_sizes_across_slabs_and_tiles(native_core, shape):
    x = normal(*shape) + np.linspace(0, 9, math.prod(shape), dtype="float16").reshape(shape)
    for name, dim in itertools.product(NAMES, [None, 0, 1] if 1 not in shape else [None, 0]):
        got = getattr(safe, name)(x, dim, dtype="float64")
        np.testing.assert_allclose(got, exact(name, x, dim), rtol=1e-11, atol=1e-11)


def test_float16_blocks_cost_no_visible_accuracy(native_core):
    for x in (normal(40, 4099), np.tile(np.float16([60_000] * 64 + [-60_000] * 63), (2, 1))):
        np.testing.assert_array_equal(safe.sum(x, 1), exact("sum", x, 1).astype(np.float16))


@pytest.mark.parametrize("shape", [(3, 32), (70, 8192), (9, 65_536 + 96)])
def test_float16_rows_of_whole_steps(native_core, shape):
    """They have a loop of their own. In the last shape, a chunk ends between two slabs of a row."""
    x = normal(*shape)
    for rows in (x, x[::-2], x[:, : max(32, shape[1] - 32)], x.reshape(shape[0], -1, 32)[:, ::2]):
        for name, dim in itertools.product(["sum", "mean"], [None, -1]):
            expected = exact(name, rows, dim).astype(np.float16)
            np.testing.assert_array_equal(getattr(safe, name)(rows, dim), expected)


def test_results_do_not_depend_on_threads_or_instruction_set(native_core):
    x = normal(1100, 1500, dtype="float32") * np.logspace(-9, 9, 1500, dtype="float32")

    def results():
        return [f(x, dim, dtype="float64").tobytes() for f in (safe.sum, safe.var) for dim in (None, 0, 1)]

    before = native_core.set_threads(1)
    try:
        alone = results()
        native_core.set_threads(5)
        assert results() == alone
    finally:
        native_core.set_threads(before)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ulprit._native, "core", ulprit._native.available()["portable"])
        assert results() == alone


@pytest.mark.parametrize("target", ["float16", "bfloat16", *FP8, "float6_e2m3fn", "float4_e2m1fn"])
def test_narrowing_rounds_once_in_every_gap(native_core, target):
    format = formats.get(target)
    grid = format.decode(np.arange(2**format.bits))
    grid = np.unique(grid[np.isfinite(grid)])
    ties = (grid[1:] + grid[:-1]) / 2
    x = np.concatenate([grid, ties, ties * (1 + 2**-40), ties * (1 - 2**-40), [1e300, -np.inf, 1e-300]])
    got = safe.max(x[:, None], 1, dtype=target)
    assert got.dtype.name == target
    np.testing.assert_array_equal(got.astype(np.float64), format.round(x))


def test_narrowing_to_float32(native_core):
    x = normal(5000, dtype="float64") * np.logspace(-50, 42, 5000)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(
            safe.min(x[None], 0, dtype="float32"), x.astype(np.float32), strict=True
        )


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", FORMATS)
def test_tensors_get_the_exact_answer_rounded(route, name, dtype):
    # Multiples of 2^-6, whose sums float32 holds exactly.
    x = (torch.from_numpy(normal(37, 50, dtype="float32")) * 64).round().div(64).to(getattr(torch, dtype)).T
    for dim, keepdim, target in itertools.product([None, 0, (1, 0)], [False, True], [None, torch.float32]):
        got = getattr(safe, name)(x, dim, keepdim=keepdim, dtype=target)
        assert got.dtype == (target or x.dtype)
        expected = formats.get(got.dtype).round(exact(name, x, dim, keepdims=keepdim))
        np.testing.assert_array_equal(values(got), expected, strict=True)


def test_the_result_is_not_rounded_twice(route):
    x = torch.tensor([1, 2**-11, 2**-40])
    assert safe.sum(x, dtype=torch.float16) == 1 + 2**-10
    assert safe.sum(-x, dtype=torch.float16) == -1 - 2**-10
    assert safe.sum(x * torch.tensor([1, 3, -1]), dtype=torch.float16) == 1 + 2**-10


def test_long_and_large_sums(route):
    assert safe.sum(torch.ones(60_000, dtype=torch.float16)) == 60_000
    assert safe.mean(torch.full((100_000,), 60_000.0, dtype=torch.float16)) == 60_000
    assert safe.sum(torch.ones(70_000, dtype=torch.float16)) == math.inf
    assert safe.sum(torch.ones(500).to(torch.float8_e4m3fn)).item() == 448
    for dtype in (torch.bfloat16, torch.float32):
        top = torch.finfo(dtype).max
        assert safe.mean(torch.full((99,), top, dtype=dtype)) == top
        assert safe.sum(torch.tensor([top] * 65 + [-top] * 64, dtype=dtype)) == top


@pytest.mark.parametrize(("centre", "step"), [(1e7, 1), (2.0**80, 2.0**57), (2.0**-50, 2.0**-73)])
def test_variance_far_from_zero(route, centre, step):
    steps = np.random.default_rng(0).integers(0, 4, 40_000)
    x = torch.from_numpy(centre + step * steps).float()
    n = len(steps)
    truth = Fraction(int(n * (steps**2).sum() - steps.sum() ** 2), n * (n - 1)) * Fraction(step) ** 2
    assert safe.var(x, dtype=torch.float64).item() == pytest.approx(float(truth), rel=1e-12, abs=0)


def test_variance_of_a_constant_is_zero_and_an_outlier_first_costs_nothing(route):
    assert safe.var(torch.full((3, 40_001), 0.1), 1).tolist() == [0, 0, 0]
    x = torch.full((40_001,), 0.1)
    x[0] = 1e9
    assert safe.var(x).item() == pytest.approx(1e18 / 40_001, rel=2**-23)


@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize("correction", [0, 1, 2.5, 4, 9, -1])
def test_correction(route, correction):
    x = torch.tensor([[1.0, 2, 4, 8], [3, 3, 3, 3]])
    expected = torch.var(x, 1, correction=correction)
    torch.testing.assert_close(safe.var(x, 1, correction=correction), expected, equal_nan=True)


def test_a_special_value_in_any_position(native_core):
    for special, name, dim in itertools.product([np.nan, np.inf, -np.inf], NAMES, [0, 1]):
        x = np.where(np.eye(75), special, normal(75, 75)).astype("float16")
        with np.errstate(invalid="ignore"):
            expected = exact(name, x, dim)
        np.testing.assert_allclose(getattr(safe, name)(x, dim, dtype="float64"), expected)


@pytest.mark.parametrize("position", [0, 33_000, -1])
def test_nan_propagates_from_any_slab(route, position):
    x = torch.ones(70_000, dtype=torch.bfloat16)
    x[position] = math.nan
    assert all(getattr(safe, name)(x).isnan() for name in NAMES)


def test_infinities(route):
    x = torch.full((2, 99), -math.inf, dtype=torch.float16)
    assert safe.max(x) == safe.sum(x) == -math.inf
    assert safe.min(-x, 0).isposinf().all()
    assert safe.sum(torch.cat([x, -x])).isnan()


def test_subnormals_survive_a_host_that_flushes_them():
    x = torch.full((100,), 2.0**-140)
    torch.set_flush_denormal(True)
    try:
        total = safe.sum(x)
    finally:
        torch.set_flush_denormal(False)
    assert total.item() == 100 * 2.0**-140


@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("shape", "dim"), [((0,), 0), ((3, 0), 1), ((3, 0), 0), ((), 0), ((), ()), ((2, 3), ())]
)
def test_empty_and_scalar_input_as_in_pytorch(route, name, shape, dim):
    x = torch.ones(shape, dtype=torch.float16)
    try:
        expected = PYTORCH[name](x, dim)
    except IndexError:
        with pytest.raises(ulprit.UsageError, match="of no elements"):
            getattr(safe, name)(x, dim)
    else:
        torch.testing.assert_close(getattr(safe, name)(x, dim), expected, equal_nan=True)


def test_numpy_gets_numpy_back():
    assert type(safe.sum(np.ones(3, np.float16))) is np.float16
    assert safe.mean(np.ones((2, 3), ml_dtypes.bfloat16), 1, keepdim=True).shape == (2, 1)
    assert safe.max(np.float32(2), dtype=torch.bfloat16).dtype == ml_dtypes.bfloat16
    assert safe.sum(np.array([1, 1, 2], ml_dtypes.float8_e8m0fnu)) == 4


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dim", [None, 0, (0, 2)])
def test_gradients(route, name, dim):
    x = torch.from_numpy(normal(2, 3, 2, dtype="float64")).requires_grad_()

    def function(x):
        return getattr(safe, name)(x, dim)

    assert torch.autograd.gradcheck(function, x, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, x, fast_mode=True)
    for dtype in (torch.float16, torch.float8_e4m3fn):
        narrow = (x.detach() * 2).round().to(dtype).requires_grad_()
        wide = narrow.detach().double().requires_grad_()
        result = function(narrow)
        result.backward(torch.ones_like(result))
        PYTORCH[name](wide, (0, 1, 2) if dim is None else dim).sum().backward()
        assert torch.equal(narrow.grad.float(), wide.grad.to(dtype).float())


@pytest.mark.parametrize("name", NAMES)
def test_transforms_and_tracers_see_ordinary_ops(name):
    from torch.fx.experimental.proxy_tensor import make_fx

    function = getattr(safe, name)
    x = torch.from_numpy(normal(4, 9))
    assert torch.equal(torch.vmap(function)(x), function(x, 1))
    assert torch.equal(make_fx(lambda x: function(x))(torch.zeros_like(x))(x), function(x))
    assert function(x.to("meta"), 0).shape == (9,)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: safe.sum(x, 2), r"dim must be in \[-2, 1\]"),
        (lambda x: safe.sum(x, (0, -2)), "twice"),
        (lambda x: safe.var(x, True), "dim must be an integer"),
        (lambda x: safe.var(x, correction=math.nan), "correction"),
        (lambda x: safe.sum(x, dtype=torch.int32), "floating-point"),
        (lambda x: safe.sum(x, dtype="tf32"), "PyTorch has no tf32"),
        (lambda x: safe.sum(x.numpy(), dtype="tf32"), "NumPy has no tf32"),
        (lambda x: safe.sum(x, dtype="float4_e2m1fn_x2"), "cannot pack"),
        (lambda x: safe.sum(x.int()), "floating-point"),
        (lambda x: safe.sum(x.cfloat()), "one real number"),
        (lambda x: safe.sum(x.to_sparse()), "dense"),
        (lambda x: safe.sum(x.tolist()), "not list"),
        (lambda x: safe.sum(np.ma.masked_array(x.numpy())), "ignore the mask"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ulprit.UsageError, match=message):
        call(torch.ones(2, 3))


def test_numpy_input_loads_no_framework_and_only_the_kernels_are_public():
    code = (
        "import sys, numpy; from ulprit import safe; x = numpy.ones(9, 'f4');"
        "print(safe.var(x), safe.cast_no_underflow(x, 'float16')[0], 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "0.0 1.0 False\n"
    assert [name for name in dir(safe) if name[0].isalpha()] == safe.__all__
