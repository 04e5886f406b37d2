import functools
import importlib
import subprocess
import sys

import numpy as np
import pytest
import torch

import ulprit
from ulprit._registry import registration


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(registration, "OPS", {})


@pytest.fixture
def scale():
    @ulprit.register_op
    def scale(x: torch.Tensor, factor: float = 2.0):
        """Multiplies."""
        return x * factor

    return scale


def test_the_function_is_the_op_and_its_native_provider(scale):
    assert (scale.name, scale.__doc__, scale(3), scale(3, factor=5)) == ("scale", "Multiplies.", 6, 15)
    native = scale.impls["native"]
    assert (native.impl_fn(4), native.supported, native.supports_args(4)) == (8, True, True)
    assert (scale.dtypes, scale.sizes, scale.contract) == (
        ("float16", "bfloat16", "float32"),
        None,
        ulprit.Contract(),
    )


def test_an_op_states_its_name_dtypes_sizes_and_contract():
    contract = ulprit.Contract(tf32=True)
    op = ulprit.register_op(
        name="minus", dtypes=[torch.float32, "bf16"], sizes=[{"n": 3}], contract=contract
    )(torch.neg)
    assert (op.name, op.dtypes, op.sizes, op.contract) == (
        "minus",
        ("float32", "bfloat16"),
        ({"n": 3},),
        contract,
    )


def test_supported_is_static_and_supports_args_is_asked_each_time(scale):
    @scale.register_impl(
        "adder", supported=False, supports_args=lambda x, factor=2.0: factor == 2, inplace=True
    )
    def adder(x, factor=2.0):
        return x + x

    assert list(scale.impls) == ["native", "adder"]
    assert (adder is scale.impls["adder"], adder.supported, adder.inplace, adder(4)) == (True, False, True, 8)
    assert (adder.supports_args(1), adder.supports_args(1, factor=3)) == (True, False)


def test_the_generator_gets_the_keywords(scale):
    @scale.register_input_generator
    def inputs(dtype, n=2):
        return (torch.ones(n, dtype=dtype),)

    assert scale.generate_inputs(dtype=torch.half, n=5)[0].shape == (5,)
    assert inputs(torch.half)[0].shape == (2,)


def test_tolerance_is_the_override_then_the_table_then_an_error(scale):
    scale.override_tolerance(torch.float16, atol=0.5, rtol=0.25)
    assert (
        scale.get_tolerance(torch.float16) == scale.get_tolerance(np.float16) == {"atol": 0.5, "rtol": 0.25}
    )
    assert scale.get_tolerance(torch.bfloat16) == {"atol": 1e-3, "rtol": 1.6e-2}
    assert ulprit.DEFAULT_TOLERANCES[torch.float16] == {"atol": 1e-3, "rtol": 1e-3}
    with pytest.raises(ValueError, match=r"(?s)DEFAULT_TOLERANCES.*scale\.override_tolerance\('int64', atol"):
        scale.get_tolerance(torch.int64)


def wrong_name(x, by=2.0): ...
def wrong_default(x, factor=3.0): ...
def one_more(x, factor=2.0, out=None): ...


@pytest.mark.parametrize(
    ("misuse", "line"),
    [
        (lambda op: ulprit.register_op(name="scale")(abs), "@ulprit.register_op(name='scale_2')"),
        (lambda op: ulprit.register_op("norm"), "@ulprit.register_op(name='norm')"),
        (lambda op: ulprit.register_op(functools.partial(abs)), '@ulprit.register_op(name="my_op")'),
        (lambda op: ulprit.register_op(abs, dtypes=torch.half), "dtypes=[torch.bfloat16]"),
        (lambda op: ulprit.register_op(abs, dtypes=[]), "dtypes=[torch.bfloat16]"),
        (lambda op: ulprit.register_op(abs, sizes={"n": 3}), 'sizes=[{"num_tokens": 1'),
        (lambda op: ulprit.register_op(abs, stress={"range": (0, 1)}), 'stress={"domain"'),
        (lambda op: op.register_impl("native")(op), "@scale.register_impl('native_2')"),
        (lambda op: [op.register_impl("a")(op) for _ in "12"], "@scale.register_impl('a_2')"),
        (lambda op: op.register_impl(wrong_name), '@scale.register_impl("triton")'),
        (lambda op: op.register_impl("a")(wrong_name), "def wrong_name(x, factor=2.0):"),
        (lambda op: op.register_impl("a")(wrong_default), "def wrong_default(x, factor=2.0):"),
        (lambda op: op.register_impl("a")(one_more), "def one_more(x, factor=2.0):"),
        (lambda op: op.register_impl("a")(lambda x: x), "lambda x, factor=2.0: ..."),
        (
            lambda op: op.register_impl("a", supports_args=lambda x: True),
            "supports_args=lambda x, factor=2.0:",
        ),
        (lambda op: op.register_impl("a", supports_args=True), "supports_args=lambda x, factor=2.0:"),
        (
            lambda op: op.register_impl("a", supported=torch.cuda.is_available),
            "@scale.register_impl('a', supports",
        ),
        (lambda op: op.generate_inputs(dtype=torch.half), "@scale.register_input_generator"),
    ],
)
def test_an_error_gives_the_line_to_write(scale, misuse, line):
    with pytest.raises(ulprit.UsageError) as caught:
        misuse(scale)
    assert f"\n    {line}" in str(caught.value)
    assert registration.OPS["scale"] is scale


def test_a_bad_override_is_refused(scale):
    with pytest.raises(ulprit.UsageError, match="atol must be"):
        scale.override_tolerance(torch.half, atol=float("nan"), rtol=0)


def test_functions_whose_signature_says_nothing_are_taken(scale):
    scale.register_impl("builtin")(torch.mul)
    scale.register_impl("wrapper")(lambda *args, **kwargs: scale(*args, **kwargs))
    assert [impl(torch.ones(()), 3) for impl in scale.impls.values()] == [3, 3, 3]


def test_a_module_may_run_again_but_another_may_not_take_its_name(pytester):
    source = "import ulprit\nop = ulprit.register_op(abs, name='taken')"
    pytester.makepyfile(first_ops=source, second_ops=source)
    pytester.syspathinsert()
    first = importlib.import_module("first_ops")
    before = first.op
    assert importlib.reload(first).op is registration.OPS["taken"] is not before
    with pytest.raises(ulprit.UsageError, match=r"already registered, at .*first_ops\.py:2"):
        importlib.import_module("second_ops")


def test_registering_needs_no_framework():
    code = "import sys, ulprit; ulprit.register_op(abs).get_tolerance('float16')"
    code += "; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("option", "said"),
    [
        ({"overwrites": ["y"]}, "names no argument: 'y'"),
        ({"overwrites": 1}, "names no argument: 1"),
        ({"check_dtype": "no"}, "True or False"),
        ({"diagnose": None}, "True or False"),
        ({"resolution": -1}, "from 0 up"),
    ],
)
def test_the_options_of_check_are_checked_at_once(option, said):
    with pytest.raises(ulprit.UsageError, match=said):
        ulprit.register_op(lambda x: x, name="misdeclared", **option)
