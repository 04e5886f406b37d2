"""With `tolerances="torch"`, the verdict is PyTorch's, except in the cases listed at the end."""

import functools
import inspect
import itertools
import math

import compare_oracle as oracle
import numpy as np
import pytest
import torch
import torch.distributed as distributed
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh

import ulprit
from ulprit._values import arrays

pytestmark = [
    pytest.mark.filterwarnings("ignore::ulprit.VacuousComparisonWarning"),
    pytest.mark.filterwarnings("ignore:.*(beta state|experimental|deprecated|prototype|invariant checks)"),
]
ours = functools.partial(ulprit.assert_close, tolerances="torch")
NAMES = "float64 float32 float16 bfloat16 complex64 complex128 int8 uint8 int16 int32 int64 bool".split()  # noqa: SIM905
FLAGS = ("equal_nan", "allow_subclasses", "check_device", "check_dtype", "check_layout", "check_stride")


def verdict(function, actual, expected, **options):
    try:
        function(actual, expected, **options)
    except AssertionError:
        return "fail"
    except (TypeError, ValueError, RuntimeError):
        return "error"
    return "pass"


def test_every_argument_is_taken_with_its_default():
    mine = inspect.signature(ulprit.assert_close).parameters
    for name, parameter in inspect.signature(torch.testing.assert_close).parameters.items():
        assert (mine[name].kind, mine[name].default) == (parameter.kind, parameter.default)
    assert inspect.signature(ulprit.compare).parameters == mine


@pytest.mark.parametrize("name", NAMES)
def test_values_agree_wherever_pytorch_is_right(name):
    """Pairs at the bound and around it. PyTorch may differ only within its own rounding of that bound."""
    dtype = getattr(torch, name)
    rtol, atol = torch.testing._comparison.default_tolerances(dtype)
    eps = torch.finfo(dtype).eps if name in oracle.FLOATS + oracle.COMPLEX else 0
    rng, seen = np.random.default_rng(0), []
    for factor in (0, 0.5, 0.9, 1, 1.1, 2, 100):
        expected = oracle.random_values(rng, name, 60, wild=factor in (0, 100))
        actual = oracle.near_the_bound(rng, expected, name, atol * factor, rtol * factor)
        actual[:5] = expected[5:10]
        tensors = zip(arrays.to_torch(actual)[:, None], arrays.to_torch(expected)[:, None], strict=True)
        for a, e, pair in zip(map(oracle.exact, actual), map(oracle.exact, expected), tensors, strict=True):
            seen.append(verdict(ours, *pair))
            assert (seen[-1] == "pass") == oracle.is_close(a, e, atol, rtol)
            if seen[-1] != verdict(torch.testing.assert_close, *pair):
                allowed = atol + rtol * abs(e)
                assert abs(abs(a - e) - allowed) <= 2 * eps * allowed + 2**-24 * (name == "float16")
    assert set(seen) == {"pass", "fail"}


def quantized(scale, values=(1.0, 2.0)):
    return torch.quantize_per_tensor(torch.tensor(values), scale, 0, torch.qint8)


def tensors():
    square = torch.tensor([[1.0, 0], [0, 2]])
    yield from (
        square,
        square.t(),
        square + 1e-6,
        square + 1e-3,
        square.double(),
        square.half(),
        square.int(),
    )
    yield from (square.cfloat(), square.flatten(), square[:0], torch.nn.Parameter(square), square / 0)
    for dense in (square, square * 2, square.flip(0), torch.ones(2, 2)):
        yield from (
            dense.to_sparse(),
            dense.to_sparse_csr(),
            dense.to_sparse_csc(),
            dense.to_sparse_bsr((1, 1)),
        )
    yield from (square.to_sparse(1), square.to_sparse_bsc((2, 2)), square.to_sparse_bsc((1, 1)))


FAMILIES = {
    "tensors": lambda: list(tensors()),
    "quantized": lambda: [
        quantized(0.5),
        quantized(0.25),
        quantized(0.5, (1.0, 3.0)),
        torch.tensor([1.0, 2.0]),
    ],
    "arrays": lambda: [
        np.eye(2),
        np.eye(2).T,
        np.eye(2, dtype="f4"),
        np.eye(2) + 1e-6,
        np.full((2, 2), np.nan),
    ],
    "numbers": lambda: [
        *(1, 2, 1.0, 1 + 5e-8, 1 + 5e-7, 1 + 0j, 1j, math.nan, math.inf, 2**70, None),
        *(np.float32(1), np.float32(1 + 5e-7), np.float64(1), np.int8(1), np.int64(2)),
    ],
    "truths": lambda: [True, False, np.True_, None],
    "sequences": lambda: [[], (), [1.0], (1.0,), [2.0], [1.0, 1.0], [None], range(2), [0, 1], b"\0\1"],
    "mappings": lambda: [{}, {"a": 1}, {"a": 2}, {"b": 1}, {"a": 1, "b": [2]}, {"b": (2,), "a": 1}, None],
    "strangers": lambda: ["a", [1.0], {"a": 1.0}, torch.ones(1), object(), None],
}


@pytest.mark.parametrize("family", FAMILIES)
def test_structures_and_options_agree(family):
    defaults = inspect.signature(ulprit.assert_close).parameters
    choices = [
        {},
        {"atol": 1.5, "rtol": 0},
        {"atol": 1},
        *({flag: not defaults[flag].default} for flag in FLAGS),
    ]
    seen = set()
    for pair in itertools.product(FAMILIES[family](), repeat=2):
        for options in choices:
            theirs = verdict(torch.testing.assert_close, *pair, **options)
            seen.add(theirs)
            if options == {"atol": 1}:
                # PyTorch notices the missing rtol only when it reaches a number.
                theirs = "error"
            assert verdict(ours, *pair, **options) == theirs, (pair, options)
    assert {"pass", "fail"} <= seen


def test_a_message_replaces_or_wraps_the_usual_one():
    with pytest.raises(AssertionError, match=r"^mine$"):
        ours(1.0, 2.0, msg="mine")
    with pytest.raises(AssertionError, match=r"(?s)^Header\nnot close: .*Footer$"):
        ours(1.0, 2.0, msg=lambda text: f"Header\n{text}\nFooter")
    assert str(ulprit.compare([1], [], msg="mine")) == "mine"
    ours(1.0, 1.0, msg=lambda _: pytest.fail("called for a pass"))


def test_nested_tensors_agree():
    offsets = torch.tensor([0, 1, 3])
    one, same, other = (
        torch.nested.nested_tensor_from_jagged(torch.tensor([1.0, 2, x]), offsets) for x in (3, 3, 4)
    )
    for function in (ours, torch.testing.assert_close):
        assert [verdict(function, one, side) for side in (same, other, torch.ones(2, 2))] == [
            "pass",
            "fail",
            "fail",
        ]


def test_distributed_tensors_agree():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1,))
        cases = [(1.0, Replicate()), (2.0, Replicate()), (1.0, Shard(0))]
        sides = [DTensor.from_local(torch.full((2,), value), mesh, [place]) for value, place in cases]
        for function in (ours, torch.testing.assert_close):
            found = [verdict(function, sides[0], side) for side in (*sides, torch.ones(2))]
            assert found == ["pass", "fail", "fail", "error"]
    finally:
        distributed.destroy_process_group()


def pair(actual, expected, dtype, other=None):
    return torch.tensor([actual], dtype=dtype), torch.tensor([expected], dtype=other or dtype)


def coo(indices, values):
    return torch.sparse_coo_tensor([indices], values, (2,))


EXACT = {"atol": 0, "rtol": 0}
# name: (inputs, options, PyTorch's verdict, ours). docs/assert-close.md has the same list.
DIFFERENCES = {
    "integers are rounded": (
        lambda: pair(2**30 + 50, 2**30, torch.int32),
        {"atol": 1, "rtol": 0},
        "pass",
        "fail",
    ),
    "the bound is rounded": (
        lambda: pair(1.0, -(2**-20), torch.half),
        {"atol": 1, "rtol": 0},
        "pass",
        "fail",
    ),
    "the difference overflows": (lambda: pair(6e4, -6e4, torch.half), {"atol": 0, "rtol": 3}, "fail", "pass"),
    "promotion rounds": (
        lambda: pair(257, 256, torch.int32, torch.bfloat16),
        {**EXACT, "check_dtype": False},
        "pass",
        "fail",
    ),
    "fp8 takes no tolerance": (
        lambda: pair(1.0, 1.125, torch.float8_e4m3fn),
        {"atol": 1, "rtol": 0},
        "fail",
        "pass",
    ),
    "uncoalesced entries": (lambda: (coo([0, 1], [1.0, 2.0]), coo([1, 0], [2.0, 1.0])), {}, "fail", "pass"),
    "meta tensors pass": (
        lambda: (torch.ones(1, device="meta"), torch.zeros(1)),
        {"check_device": False},
        "pass",
        "error",
    ),
    "a NaN tolerance": (lambda: (1.0, 1.0), {"atol": math.nan, "rtol": 0}, "pass", "error"),
    "mixed frameworks": (lambda: (torch.ones(1), np.ones(1, "f4")), {}, "error", "pass"),
    "a tensor and a number": (lambda: (torch.tensor(1.0), 1.0), {}, "error", "pass"),
    "negative strides": (lambda: (np.ones(2)[::-1], np.ones(2)), {}, "error", "pass"),
}


@pytest.mark.parametrize("name", DIFFERENCES)
def test_where_pytorch_is_wrong_or_refuses(name):
    make, options, theirs, mine = DIFFERENCES[name]
    assert verdict(torch.testing.assert_close, *make(), **options) == theirs
    assert verdict(ours, *make(), **options) == mine
