import json

import pytest

# Loaded now: pytester unloads what a test imports, and PyTorch's modules cannot be imported twice.
import torch._dynamo  # noqa: F401

import ulprit._check
import ulprit._html
import ulprit._registry
import ulprit._stress  # noqa: F401
from ulprit._cli import main

SOURCE = """
import torch, ulprit

loads = print("loading")
narrow_contract = ulprit.Contract(accumulator="float16")

def reference(x):
    return x.float().sum(-1).to(x.dtype)

def honest(x):
    return reference(x.flip(-1))

def narrow(x):
    return sum(x.unbind(-1))

def no_tail(x):
    return reference(x[:, : x.shape[1] // 8 * 8])

def no_gradient(x):
    return reference(x / 2 + x.detach() / 2)

def in_place(x):
    return reference(x.mul_(-1)).neg()

def wide(x):
    return x.float().sum(-1)

def prescaled(x):
    return reference((x / 3).float() * 3).to(x.dtype)

def exits(x):
    raise SystemExit(0)

def make(dtype, rows=128, n=256):
    return (torch.randn(rows, n).to(dtype),)

def make_half(dtype=torch.float16):
    return make(dtype)

def needs_sizes(dtype, n):
    return make(dtype, n)
"""


@pytest.fixture
def check(pytester, capfd):
    pytester.makepyfile(sums=SOURCE)

    def check(kernel, *args, inputs="sums.py:make"):
        status = main(["check", kernel, "--reference", "sums.py:reference", "--inputs", inputs, *args])
        return status, *capfd.readouterr()

    return check


def test_an_honest_kernel_passes_in_three_dtypes_and_the_file_runs_once(check):
    status, out, err = check("sums.py:honest", "--json")
    result = json.loads(out)
    assert (status, result["verdict"], err) == (0, "rounding", "loading\n")
    assert list(result["reports"]) == ["float16", "bfloat16", "float32"]


def test_the_worst_dtype_gives_the_verdict(check, pytester):
    status, out, _ = check("sums:narrow", "--dtype", "fp32", "bf16", "--json", "--html", "page.html")
    result = json.loads(out)
    assert (status, result["verdict"], result["dtype"]) == (1, "bug", "bfloat16")
    assert result["reports"]["float32"]["verdict"] == "rounding"
    assert "<svg" in (pytester.path / "page.html").read_text(encoding="utf-8")
    assert check("sums:narrow", "--dtype=fp32,bf16")[1].endswith("\nbug: bfloat16\n")


def test_float64_is_inconclusive(check):
    status, out, _ = check("sums.py:honest", "--dtype", "float64")
    assert (status, out.split(":")[0]) == (3, "inconclusive")


def test_stress_gradients_and_contract(check):
    for kernel, option, without, given in [
        ("no_tail", ["--stress"], 0, 1),
        ("no_tail", ["--stress", "--without", "sizes", "--domain", "0", "9", "--trials=5"], 0, 0),
        ("no_gradient", ["--gradients"], 0, 1),
        ("narrow", ["--contract", "sums.py:narrow_contract"], 1, 0),
    ]:
        assert check(f"sums.py:{kernel}", "--dtype=half")[0] == without
        assert check(f"sums.py:{kernel}", "--dtype=half", *option)[0] == given


@pytest.mark.parametrize("mode", [[], ["--stress", "--trials=1", "--seconds=60", "--also=sizes"]])
@pytest.mark.parametrize(
    ("kernel", "option", "without", "given"),
    [
        ("in_place", ["--overwrites", "x"], 1, 0),
        ("in_place", ["--overwrites=-1"], 1, 0),
        ("wide", ["--no-check-dtype"], 1, 0),
        ("honest", ["--resolution=1e-9"], 0, 3),
        ("prescaled", ["--strict"], 0, 1),
    ],
)
def test_the_options_of_check(check, mode, kernel, option, without, given):
    words = f"sums.py:{kernel}", "--dtype=half", *mode
    assert check(*words, "--no-diagnose")[0] == without
    assert check(*words, "--no-diagnose", *option)[0] == given


def test_the_loosest_level_is_shown_and_a_diagnosis_can_be_left_out(check):
    result = json.loads(check("sums.py:prescaled", "--dtype=fp32,half", "--json")[1])
    assert (result["level"], result["dtype"]) == ("working-precision", "float16")
    for option, causes in [([], ["narrow-accumulator"]), (["--no-diagnose"], [])]:
        assert json.loads(check("sums.py:narrow", "--dtype=half", "--json", *option)[1])["causes"] == causes


def test_a_port_to_a_narrower_dtype_states_it(check, pytester):
    pytester.makepyfile(port="from sums import *\ndef kernel(x): return reference(x.half()).float()")
    assert check("port.py:kernel", "--dtype=fp32", "--no-diagnose")[0] == 1
    assert check("port.py:kernel", "--dtype=fp32", "--working-dtype=float16")[0] == 0


def test_a_kernel_that_exits_is_a_bug(check):
    status, out, _ = check("sums.py:exits")
    assert status == 1 and "sys.exit(0)" in out and "float16 128 x 256" in out


def test_a_failure_is_written_as_a_test_that_fails(check, pytester):
    assert check("sums.py:no_tail", "--dtype=half", "--stress", "--write-test=test_tail.py")[0] == 1
    result = pytester.runpytest("test_tail.py")
    result.assert_outcomes(failed=1)
    assert "CheckError" in result.stdout.str()


def test_the_seed_fixes_the_inputs_and_the_generator_s_default_the_dtype(check):
    first, same, other = (
        check("sums.py:narrow", "--json", f"--seed={n}", inputs="sums.py:make_half")[1] for n in "112"
    )
    assert first == same != other
    assert list(json.loads(first)["reports"]) == ["float16"]


def test_files_in_packages_and_files_with_taken_names(check, pytester):
    pytester.makepyfile(
        **{"pack/__init__": "", "pack/base": SOURCE, "pack/kernel": "from .base import honest"}
    )
    pytester.makepyfile(json="from sums import honest", **{"my-kernel.v2": "from sums import honest"})
    (pytester.path / "my-kernel.py").rename("my-kernel.v2.py")
    for target in ("pack/kernel.py:honest", "json.py:honest", "my-kernel.v2.py:honest"):
        assert check(target, "--dtype=half")[0] == 0


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["sums.py"], "file.py:name"),
        (["absent.py:kernel"], "no file absent.py"),
        (["absent:kernel"], "no module absent"),
        (["sums.py:absent"], "It has: reference, honest"),
        (["sums.py:loads"], "not a function"),
        (["sums.py:honest", "--dtype=float17"], "not a known format"),
        (["sums.py:honest", "--contract=sums.py:honest"], "must be a ulprit.Contract"),
        (["sums.py:honest", "--inputs=sums.py:needs_sizes"], "def needs_sizes(dtype, "),
        (["sums.py:honest", "--html=sums.py"], "Python source"),
        (["sums.py:honest", "--trials=5"], "--trials needs --stress"),
        (["sums.py:honest", "--seconds=5"], "--seconds needs --stress"),
        (["sums.py:honest", "--overwrites=y"], "names no argument"),
        (["sums.py:honest", "--resolution=-1"], "from 0 up"),
        (["sums.py:honest", "--working-dtype=int8"], "float format"),
        (["exits.py:kernel"], "sys.exit(0)"),
        (["broken.py:kernel"], "SyntaxError"),
    ],
)
def test_misuse_exits_with_2(check, pytester, args, said):
    pytester.makepyfile(exits="import sys\nsys.exit(0)", broken="def")
    status, out, err = check(*args)
    assert (status, out) == (2, "")
    assert said in err


def test_what_c_code_prints_stays_out_of_the_json(check, pytester):
    pytester.makepyfile(sums=SOURCE + "import ctypes\nctypes.CDLL(None).puts(b'from C')")
    status, out, err = check("sums.py:narrow", "--dtype=half", "--json")
    assert (status, json.loads(out)["verdict"]) == (1, "bug")
    assert "from C" in err
