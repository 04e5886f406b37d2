"""What `assert_close` and `compare` take, give back and refuse."""

import collections
import dataclasses
import json
import math
import os
import pickle
import subprocess
import sys
import tracemalloc
import warnings
import weakref

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import ulprit
from ulprit import DEFAULT_TOLERANCES, UsageError, VacuousComparisonWarning, assert_close, compare

pytestmark = pytest.mark.filterwarnings("error::ulprit.VacuousComparisonWarning")
VLLM = {
    torch.float64: (1e-8, 1e-8),
    torch.float32: (1e-5, 1.3e-6),
    torch.float16: (1e-3, 1e-3),
    torch.bfloat16: (1e-3, 1.6e-2),
    torch.float8_e4m3fn: (0.1, 0.1),
    torch.float8_e5m2: (0.2, 0.2),
    torch.float4_e2m1fn_x2: (0.3, 0.3),
    ml_dtypes.float4_e2m1fn: (0.3, 0.3),
    torch.int8: (1, 0),
}


@dataclasses.dataclass
class Result:
    logits: object
    cache: object = None


def test_the_table_has_the_figures_of_vllm_under_any_name_of_a_dtype():
    for dtype, (atol, rtol) in VLLM.items():
        assert DEFAULT_TOLERANCES[dtype] == {"atol": atol, "rtol": rtol}
    for key in ("float16", "half", np.float16, np.dtype(">f2"), jnp.float16, ulprit.formats.get("float16")):
        assert DEFAULT_TOLERANCES[key] == DEFAULT_TOLERANCES[torch.float16]
    floats = {name for name in ulprit.formats.names() if ulprit.formats.get(name).is_float}
    assert set(DEFAULT_TOLERANCES) == floats | {"int8", "complex32", "complex64", "complex128"}
    assert not any(key in DEFAULT_TOLERANCES for key in (torch.int32, "bool", "nonsense", []))
    with pytest.raises(TypeError):
        DEFAULT_TOLERANCES["float16"]["atol"] = 1


def test_the_tolerance_comes_from_the_arguments_then_the_overrides_then_the_table():
    def used(dtypes, **options):
        sides = [torch.tensor([value]).to(dtype) for value, dtype in zip((100, 1), dtypes, strict=True)]
        (failure,) = compare(*sides, check_dtype=False, **options).failures
        return failure.atol, failure.rtol

    half, rows = [torch.float16] * 2, {np.float16: {"atol": 2, "rtol": 3}}
    assert used(half) == (1e-3, 1e-3)
    assert used(half, tolerances="torch") == (1e-5, 1e-3)
    assert used(half, tolerances=rows) == (2, 3)
    assert used(half, tolerances=rows, atol=4, rtol=5) == (4, 5)
    assert used([torch.bfloat16] * 2, tolerances=rows) == (1e-3, 1.6e-2)
    assert used([torch.int8, torch.bfloat16]) == (1, 1.6e-2)
    assert used([torch.int8] * 2, tolerances="torch") == used([torch.uint8] * 2) == (0, 0)


def test_packed_fp4_tensors():
    def packed(*codes):
        return torch.tensor(codes, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)

    assert_close(packed(0x63), packed(0x54))  # 1.5 for 2, and 4 for 3
    (failure,) = compare(packed(0x22, 0x72), packed(0x22, 0x22)).failures
    assert (failure.shape, failure.worst[0].index, failure.worst[0].actual) == ((4,), (3,), 6)
    assert not compare(packed(0x63), packed(0x54), tolerances={"float4_e2m1fn": {"atol": 0, "rtol": 0}})
    assert_close(packed(0x63), torch.tensor([1.5, 4]), check_dtype=False, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e4m3fn", "int32", "complex64"])
def test_frameworks_mix(name):
    def forms(values):
        array = np.array(values).astype(getattr(ml_dtypes, name, None) or name)
        return (
            array,
            array[::-1].copy()[::-1],
            jnp.asarray(array),
            torch.tensor(values).to(getattr(torch, name)),
        )

    for actual in forms([1, 2, 4]):
        for same, other in zip(forms([1, 2, 4]), forms([1, 2, 8]), strict=True):
            assert_close(actual, same)
            assert compare(actual, other).failures[0].worst[0].index == (2,)


def test_a_python_number_takes_the_dtype_and_tolerance_of_the_array():
    assert_close(torch.tensor(0.1, dtype=torch.bfloat16), 0.1)
    assert_close(3, jnp.float32(3))
    assert_close(np.array(True), True)
    assert not compare(torch.tensor(0.1), 0.1, atol=0, rtol=0)
    assert "dtypes differ" in str(compare(torch.tensor(1), 1.0))
    assert "shapes differ: got 2, expected scalar" in str(compare(torch.ones(2), 1.0))


def test_python_integers_of_any_size_are_exact():
    assert_close(2**80, 2**80)
    assert_close(2**80 + 1, 2**80, atol=1, rtol=0)
    assert_close(2**80, 2.0**80, check_dtype=False)
    assert not compare(2**80 + 1, 2**80)
    assert not compare(10**400, math.inf, check_dtype=False)


def test_every_bad_leaf_is_reported_with_its_path():
    one, two = torch.ones(3), torch.full((3,), 2.0)
    pair = collections.namedtuple("pair", "first second")
    actual = {
        "a": [one, two, one],
        "b": Result(two, pair(one, 5)),
        "c": one[:2],
        "d": None,
        "e": [one],
        "extra": 1,
    }
    expected = {"a": (one, one, one), "b": Result(one, [one, 6]), "c": one, "d": one, "e": [two, one], 7: 1}
    result = compare(actual, expected)
    assert [(failure.path, failure.problem) for failure in result.failures] == [
        ("", "the keys differ: actual lacks 7 and adds 'extra'"),
        ("['a'][1]", None),
        ("['b'].logits", None),
        ("['b'].cache[1]", None),
        ("['c']", "the shapes differ: got 2, expected 3"),
        ("['d']", "the types differ: got None, expected Tensor"),
        ("['e']", "the lengths differ: got 1, expected 2"),
        ("['e'][0]", None),
    ]
    assert (result.size, result.mismatches, result.max_abs) == (19, 10, 1)
    with pytest.raises(AssertionError) as caught:
        assert_close(actual, expected)
    assert str(caught.value) == str(result)
    assert all(failure.path in str(result) for failure in result.failures)


def test_dataclasses_must_be_related():
    other = dataclasses.make_dataclass("Other", ["logits", "cache"])
    assert_close(Result(1.0), Result(1.0))
    assert "classes differ: got Other, expected Result" in str(compare(other(1.0, None), Result(1.0)))


def test_a_container_may_appear_twice():
    shared = [1.0]
    assert compare([shared, shared], [shared, shared]).size == 2


def test_sparse_tensors_are_never_made_dense():
    def huge(*values):
        return torch.sparse_coo_tensor([[5, 10**6], [7, 3]], values, (10**7, 10**7), check_invariants=True)

    assert_close(huge(1.0, 2.0), huge(1.0, 2.0))
    (failure,) = compare(huge(1.0, 3.0), huge(1.0, 2.0)).failures
    assert (failure.path, failure.worst[0].index) == (".values()", (1,))


def cyclic(container, key):
    container[key] = container
    return container


def deep():
    nest = [1.0]
    for _ in range(5000):
        nest = [nest]
    return nest


@pytest.mark.parametrize("function", [assert_close, compare])
@pytest.mark.parametrize(
    ("value", "options", "words"),
    [
        (torch.ones(2, device="meta"), {}, "meta tensor has no values"),
        ({"x": [torch.ones(0, device="meta")]}, {}, r"meta tensor.*at \['x'\]\[0\]"),
        (cyclic([0], 0), {}, r"holds itself \(at \[0\]\)"),
        (cyclic({}, "x"), {}, "holds itself"),
        (deep(), {}, "nested too deeply"),
        ("text", {}, "Cannot compare str with str"),
        ([object()], {}, r"Cannot compare object with object \(at \[0\]\)"),
        ({1.0}, {}, "Cannot compare set"),
        (iter([1.0]), {}, "Cannot compare list_iterator"),
        (Result, {}, "Cannot compare type"),
        (np.array(["a"]), {}, "not supported"),
        (np.str_("a"), {}, "not supported"),
        (1.0, {"atol": -1e-9, "rtol": 0}, "atol must be a number that is zero or more"),
        (1.0, {"atol": 0, "rtol": math.nan}, "rtol must be"),
        (1.0, {"atol": "1", "rtol": 0}, "atol must be"),
        ([], {"atol": torch.ones(2), "rtol": 0}, "atol must be"),
        (1.0, {"atol": 1}, "rtol is missing"),
        (1.0, {"tolerances": "numpy"}, "tolerances must be"),
        (1.0, {"tolerances": {"float16": (1, 2)}}, "row for float16"),
        (1.0, {"tolerances": {"float16": {"atol": math.nan, "rtol": 0}}}, "atol must be"),
        (1.0, {"tolerances": {"float61": {"atol": 0, "rtol": 0}}}, "not a known format"),
        (1.0, {"msg": 3}, "msg must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_an_error_and_never_a_pass(function, value, options, words):
    with pytest.raises(UsageError, match=words):
        function(value, value, **options)


@pytest.mark.parametrize("function", [assert_close, compare])
def test_a_pass_that_zeros_would_earn_warns_at_the_callers_line(function):
    small = torch.full((8,), 5e-4, dtype=torch.float16)
    with pytest.warns(VacuousComparisonWarning, match=r"all zeros would have passed too at \[1\]") as caught:
        result = function([torch.ones(2), small], [torch.ones(2), small])
    assert [warning.filename for warning in caught] == [__file__]
    assert result is None or (result.ok and result.vacuous)


@pytest.mark.parametrize(
    ("expected", "options", "warns"),
    [
        (np.array([0.25, 0.5]), {"atol": 0.25, "rtol": 0.5}, True),
        (np.array([0.25, math.nextafter(0.5, 1)]), {"atol": 0.25, "rtol": 0.5}, False),
        (np.array([1e30]), {"atol": 0, "rtol": 1}, True),
        (np.array([1, -1], np.int8), {}, True),
        (np.array([1e-9j]), {}, True),
        (1e-9, {}, True),
        ([1e-9, 1.0], {}, False),
        (np.zeros(4), {}, False),
        (np.zeros(0), {}, False),
        (np.array([1e-9, -np.inf]), {}, False),
        (np.array([1e-9, np.nan]), {"equal_nan": True}, False),
    ],
)
def test_when_a_pass_is_vacuous(expected, options, warns):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert compare(expected, expected, **options).vacuous == warns
    assert len(caught) == warns


def test_a_result_is_frozen_plain_data():
    actual = torch.tensor([1 + 1j, math.nan])
    alive = weakref.ref(actual)
    result = compare(actual, torch.ones(2, dtype=torch.complex64))
    del actual
    assert alive() is None
    assert not result
    data = json.loads(result.to_json())
    assert (data["ok"], data["mismatches"], data["failures"][0]["worst"][1]["actual"]) == (
        False,
        2,
        ["nan", 0],
    )
    assert pickle.loads(pickle.dumps(result)).to_json() == result.to_json()
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.mismatches = 0


def test_strided_and_mixed_inputs_are_not_copied():
    expected = np.ones((1024, 1024), ">f4")
    actual = np.ones((1024, 2048), ml_dtypes.bfloat16)[::-1, ::2].T
    actual[:, 5] = 2
    compare(actual[:1], expected[:1], check_dtype=False)
    tracemalloc.start()
    try:
        assert compare(actual, expected, check_dtype=False).mismatches == 1024
        assert tracemalloc.get_traced_memory()[1] < actual.nbytes // 8
    finally:
        tracemalloc.stop()


def test_subnormals_count_on_a_host_that_flushes_them(native_core):
    tiny, zeros = np.ones(2**20, np.uint32).view(np.float32), np.zeros(2**20, np.float32)
    torch.set_flush_denormal(True)
    try:
        results = [compare(zeros[:size], tiny[:size], atol=0, rtol=0) for size in (1, 2**20)]
    finally:
        torch.set_flush_denormal(False)
    assert [(result.mismatches, result.flushed) for result in results] == [(1, 1), (2**20, 2**20)]


def test_numpy_inputs_load_no_framework():
    code = (
        "import sys, numpy, ulprit;"
        "print(ulprit.compare([numpy.ones(2), 1], [numpy.zeros(2), 1]).mismatches);"
        "print([name for name in ('numpy', 'torch', 'jax', 'scipy', 'ml_dtypes') if name in sys.modules])"
    )
    run = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=os.environ, check=True
    )
    assert run.stdout.split() == ["2", "['numpy']"]
