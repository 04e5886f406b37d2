"""The `ulprit_golden` fixture, its files, and `review_golden`."""

import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors
import scipy.fft
import torch
from diff_support import NIGHTLY, STABLE, TYPED

import ulprit
from ulprit._goldens import subjects
from ulprit._readers import safetensors_files

VERSION_1 = Path(__file__).parents[1] / "data" / "dct-golden-v1.safetensors"
RAMP = torch.arange(8.0)
EXACT = scipy.fft.dct(np.arange(8.0), norm="ortho")
BASIS = torch.tensor(scipy.fft.dct(np.eye(8), norm="ortho"), dtype=torch.float32)


def dct(x):
    return x @ BASIS


def dct_from_cosines(x):
    k = torch.arange(8.0)
    scale = torch.where(k == 0, math.sqrt(1 / 8), 0.5)
    return x @ (torch.cos(math.pi / 8 * (k[:, None] + 0.5) * k) * scale)


def subject(value, args=None, kwargs=None, **options):
    defaults = {"reference": None, "contract": None, "seed": 0, "rtol": None, "atol": None}
    return subjects.of(value, args, kwargs, **defaults | options)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "golden.safetensors"


def assert_tells_builds_from_bugs(judge):
    for output in (STABLE, NIGHTLY, EXACT):
        assert judge(torch.tensor(output, dtype=torch.float32)).verdict == "rounding"
    one_entry = BASIS.clone()
    one_entry[3, 2] *= 1.001
    for basis in (BASIS * 1.001, one_entry):
        assert judge(RAMP @ basis).verdict == "bug"


@pytest.mark.parametrize("function", [dct, dct_from_cosines])
def test_a_golden_of_the_dct(path, function):
    subject(function, (RAMP,)).store(path)
    assert_tells_builds_from_bugs(lambda output: subject(lambda x: output, (RAMP,)).judge(path)[0])


def test_a_bare_golden_of_the_dct(path):
    subject(torch.tensor(STABLE)).store(path)
    assert_tells_builds_from_bugs(lambda output: subject(output).judge(path)[0])
    assert subject(EXACT).judge(path)[0].ok
    assert "estimate" in str(subject(EXACT * 2).judge(path)[0])
    assert subject(EXACT * 1.001, rtol=2e-3, atol=1e-6).judge(path)[0].ok


def test_a_file_of_format_version_1_is_still_read():
    with safetensors.safe_open(VERSION_1, "numpy") as file:
        assert json.loads(file.metadata()["ulprit"])["version"] == 1
        assert file.get_tensor("argument 0").tolist() == RAMP.tolist()
        np.testing.assert_allclose(file.get_tensor("budget.truth.0"), EXACT, atol=1e-6)
    assert_tells_builds_from_bugs(lambda output: subject(lambda x: output, (RAMP,)).judge(VERSION_1)[0])


@pytest.mark.slow
def test_a_golden_holds_under_another_instruction_set(tmp_path):
    script = (
        "import sys, pathlib, torch, goldens.test_goldens as t;"
        "x = torch.linspace(-3, 5, 4096).reshape(8, 512).sin();"
        "f = lambda x: torch.nn.functional.layer_norm(x, (512,)).softmax(-1);"
        "print(t.subject(f, (x,)).store(pathlib.Path(sys.argv[1])))"
    )
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "default", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script, path := tmp_path / "golden"], env=environment, check=True)

    def judge(eps):
        def function(x):
            return torch.nn.functional.layer_norm(x, (512,), eps=eps).softmax(-1)

        return subject(function, (torch.empty(8, 512),)).judge(path)[0].verdict

    assert (judge(1e-5), judge(1e-4)) == ("rounding", "bug")


def test_outputs_whose_keys_json_cannot_hold(path):
    with pytest.raises(ulprit.UsageError, match="str or int"):
        subject(lambda x: {(1, 2): x}, (RAMP,)).store(path)


def test_the_same_golden_has_the_same_bytes(path, tmp_path):
    assert subject(dct, (RAMP,)).store(path)
    written = path.stat().st_mtime_ns
    torch.manual_seed(7)
    assert not subject(dct, (RAMP.clone(),)).store(path)
    assert (path.stat().st_mtime_ns, list(tmp_path.iterdir())) == (written, [path])
    assert subject(dct, (RAMP + 1,)).store(path)


def test_a_failed_write_leaves_the_old_golden(path, tmp_path, monkeypatch):
    subject(RAMP).store(path)
    before = path.read_bytes()

    def cut_short(specs, scratch, metadata):
        scratch.write_bytes(before[:20])
        raise KeyboardInterrupt

    monkeypatch.setattr(safetensors, "serialize_file", cut_short)
    with pytest.raises(KeyboardInterrupt):
        subject(RAMP + 1).store(path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


def test_stored_inputs_replace_other_random_ones(path):
    seen = []

    def function(x, *, weights):
        seen.append((x.stride(), x.requires_grad))
        return (x.float() * weights["w"]).sum(-1).to(x.dtype)

    def call(seed):
        generator = torch.Generator().manual_seed(seed)
        x = torch.randn(32, 4, generator=generator).bfloat16().T.requires_grad_()
        return (x,), {"weights": {"w": torch.randn(32, generator=generator)}}

    subject(function, *call(0)).store(path)
    assert subject(function, *call(0)).judge(path)[1] is False
    report, other_inputs = subject(function, *call(1)).judge(path)
    assert report.ok and other_inputs and seen[-1] == ((1, 4), True)


@pytest.mark.parametrize("framework", ["numpy", "jax.numpy"])
def test_a_kernel_of_another_framework(path, framework):
    module = pytest.importorskip(framework)

    def kernel(x):
        assert type(x) is type(module.ones(1))
        return module.tanh(x)

    subject(kernel, (module.linspace(-2, 2, 9, dtype="float32"),), reference=torch.tanh).store(path)
    assert subject(kernel, (module.zeros(9, "float32"),)).judge(path)[0].ok
    assert not subject(module.sin, (module.zeros(9, "float32"),)).judge(path)[0].ok


def test_arguments_that_are_changed_in_place(path):
    def scale(x):
        x.mul_(0.3)

    subject(scale, (RAMP,)).store(path)
    assert subject(scale, (RAMP,)).judge(path)[0].ok
    assert subject(lambda x: None, (RAMP,)).judge(path)[0].verdict == "bug"
    assert RAMP.tolist() == list(range(8))


def test_a_function_that_cannot_be_followed_gets_no_golden(path):
    with pytest.raises(ulprit.CheckError, match=r"inconclusive(.|\n)*bare array"):
        subject(lambda x: torch.from_numpy(np.sin(x.numpy())), (RAMP,)).store(path)
    assert not path.exists()


def test_a_failure_names_what_changed_around_it(path, monkeypatch):
    subject(dct, (RAMP,)).store(path)
    version = torch.__version__
    monkeypatch.setattr(torch, "__version__", "99.0")
    assert f"torch {version} is now 99.0" in str(subject(lambda x: -dct(x), (RAMP,)).judge(path)[0])


@pytest.mark.parametrize(
    ("args", "options", "cause"),
    [
        ((RAMP.half(), 2), {}, r"argument 0 was \(float32, 8\) and is now \(float16, 8\)"),
        ((RAMP, 3), {}, r"argument 1 was \(2\) and is now \(3\)"),
        ((RAMP,), {}, r"argument 1 .* \(absent\)"),
        ((RAMP, 2), {"contract": ulprit.Contract(tf32=True)}, "the contract was"),
    ],
)
def test_a_golden_for_another_call_is_out_of_date(path, args, options, cause):
    subject(torch.pow, (RAMP, 2)).store(path)
    with pytest.raises(ulprit.UsageError, match=f"{cause}.*--ulprit-update"):
        subject(torch.pow, args, **options).judge(path)


def test_damaged_and_newer_files(path):
    whole = VERSION_1.read_bytes()
    for content, cause in [
        (whole[:-9], "cut"),
        (whole.replace(b'version\\":1', b'version\\":3'), "format version 3, newer"),
        (whole.replace(b"budget.sigma", b"budget.sigmb"), "damaged"),
        (whole.replace(b'"argument 0"', b'"argument 7"'), "damaged"),
        (whole.replace(b"signature", b"signaturf"), "damaged"),
    ]:
        path.unlink(missing_ok=True)
        path.write_bytes(content)
        with pytest.raises(ulprit.UsageError, match=f"golden.safetensors.*{cause}"):
            subject(dct, (RAMP,)).judge(path)
    with pytest.raises(ulprit.UsageError, match="now gives the other"):
        subject(RAMP).judge(VERSION_1)


def test_bare_containers(path):
    value = {"y": RAMP.bfloat16(), "pair": (np.arange(3), 0.5)}
    subject(value).store(path)
    assert subject(dict(reversed(value.items()))).judge(path)[0].ok
    for other in (
        {"y": value["y"]},
        {**value, "z": RAMP},
        {**value, "y": value["y"][:4]},
        {**value, "y": RAMP.to(torch.float8_e4m3fn)},
        {**value, "pair": (np.array([0, 1, 3]), 0.5)},
    ):
        assert subject(other).judge(path)[0].verdict == "bug"
    subject(torch.tensor(STABLE).tolist()).store(path)
    assert subject(torch.tensor(NIGHTLY).tolist()).judge(path)[0].ok
    assert list(safetensors_files.load(path, kind="golden").arrays) == ["output 0"]


@pytest.mark.parametrize(
    ("value", "options"),
    [
        ([], {}),
        ("text", {}),
        (RAMP, {"args": ()}),
        (RAMP, {"atol": -1}),
        (dct, {"rtol": 1}),
        (dct, {"args": RAMP}),
    ],
)
def test_misuse(value, options):
    with pytest.raises(ulprit.UsageError):
        subject(value, **options)


SUITE = """
import os
import numpy as np, pytest

FACTOR = float(os.environ.get("FACTOR", 1))
X = np.linspace(1, 2, 5, dtype="float32") / 3

@pytest.mark.parametrize("case", ["a/b", "a:b", "A:b", "x" * 300])
def test_cases(ulprit_golden, case):
    ulprit_golden(X * sum(case.encode()))

class TestGroup:
    def test_several(self, ulprit_golden):
        ulprit_golden(X)
        ulprit_golden(X + 1)
        ulprit_golden(X * FACTOR, name="scaled")
        ulprit_golden(X + 2, name="last")

def test_skipped(ulprit_golden):
    if "SKIP" in os.environ:
        pytest.skip()
    ulprit_golden(X)
"""


@pytest.fixture
def suite(pytester):
    pytester.makepyfile(test_suite=SUITE)
    pytester.runpytest("--ulprit-update").assert_outcomes(passed=6)
    return pytester


def listed(result, label):
    return [Path(line).name for line in result.outlines if line.startswith(f"{label}: ")]


def goldens(pytester):
    return {
        path.name: path.read_bytes()
        for path in (pytester.path / "ulprit_goldens").rglob("*")
        if path.is_file()
    }


def test_a_missing_golden_fails_and_is_not_written(pytester):
    pytester.makepyfile(test_suite=SUITE)
    result = pytester.runpytest()
    result.assert_outcomes(failed=6)
    result.stdout.fnmatch_lines(
        ["There is no golden at *test_skipped.safetensors. Run pytest --ulprit-update*"]
    )
    assert not goldens(pytester)


def test_update_then_judge(suite, monkeypatch):
    before = goldens(suite)
    assert len({name.lower() for name in before}) == 9
    result = suite.runpytest()
    result.assert_outcomes(passed=6)
    assert "ulprit goldens" not in result.stdout.str()
    monkeypatch.setenv("FACTOR", "1.001")
    monkeypatch.setenv("SKIP", "1")
    result = suite.runpytest()
    result.assert_outcomes(passed=4, failed=1, skipped=1)
    result.stdout.fnmatch_lines(["*CheckError: bug: unlike the golden in output 0*"])
    assert listed(result, "unused") == [] and goldens(suite) == before
    assert listed(suite.runpytest("--ulprit-update"), "written") == [
        "TestGroup.test_several+scaled.safetensors"
    ]


def test_unused_goldens_are_listed_and_kept(suite):
    before = goldens(suite)
    suite.makepyfile(
        test_suite=SUITE.replace("test_skipped", "helper").replace('ulprit_golden(X + 2, name="last")', "")
    )
    last = "TestGroup.test_several+last.safetensors"
    assert listed(suite.runpytest(), "unused") == [last, "test_skipped.safetensors"]
    for selection in (["-k", "several"], ["test_suite.py::TestGroup"]):
        assert listed(suite.runpytest(*selection), "unused") == [last]
    suite.makepyfile(test_suite="def test_plain(): pass")
    assert len(listed(suite.runpytest("--ulprit-update"), "unused")) == 9
    (suite.path / "test_suite.py").rename(suite.path / "test_renamed.py")
    assert len(listed(suite.runpytest("--ulprit-update"), "unused")) == 9
    assert goldens(suite) == before


@pytest.mark.slow
def test_under_xdist(suite):
    serial = goldens(suite)
    shutil.rmtree(suite.path / "ulprit_goldens")
    result = suite.runpytest_subprocess("-n2", "--ulprit-update")
    result.assert_outcomes(passed=6)
    assert sorted(listed(result, "written")) == sorted(written := goldens(suite)) == sorted(serial)
    suite.makepyfile(
        test_suite=SUITE.replace("test_skipped", "helper").replace(
            "class Test", "@pytest.mark.xdist_group('g')\nclass Test"
        )
    )
    result = suite.runpytest_subprocess("-n2", "--dist=loadgroup")
    result.assert_outcomes(passed=5)
    assert listed(result, "unused") == ["test_skipped.safetensors"]
    suite.runpytest_subprocess("--ulprit-update").assert_outcomes(passed=5)
    assert goldens(suite) == written


def test_the_fixture_with_a_function(pytester):
    source = "import torch\ndef test_it(ulprit_golden):\n    ulprit_golden(lambda x: {}, (torch.rand(64),))"
    pytester.makepyfile(test_it=source.format("x.softmax(0)"))
    pytester.runpytest("--ulprit-update").assert_outcomes(passed=1)
    pytester.makepyfile(test_it=source.format("x.exp() / x.exp().sum()"))
    result = pytester.runpytest()
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["judged on its stored inputs*test_it.safetensors"])
    pytester.makepyfile(test_it=source.format("x.half().softmax(0).float()"))
    pytester.runpytest().assert_outcomes(failed=1)


@pytest.mark.parametrize("call", [(), (dct, (RAMP,))], ids=["estimated", "derived"])
@pytest.mark.parametrize("golden", [TYPED, torch.tensor(TYPED), np.array(TYPED, "f4"), str(TYPED)], ids=type)
def test_the_review_of_the_typed_dct(golden, call):
    review = ulprit.review_golden(golden, *call, rtol=1e-4, atol=1e-8)
    assert (review.verdict, review.wrong, bool(review)) == ("bug", (), False)
    assert review.noise == ((2,), (4,), (6,)) and set(review.noise) <= set(review.fragile)
    assert "entries 2, 4 and 6" in str(review) and ("estimate" in str(review)) == (not call)
    for output in (STABLE, NIGHTLY, EXACT):
        assert np.allclose(output, TYPED, review.rtol, review.atol)
    assert not np.allclose(EXACT * 1.001, TYPED, review.rtol, review.atol)
    assert ulprit.review_golden(golden, *call, rtol=review.rtol, atol=review.atol).ok
    assert json.loads(review.to_json())["noise"] == [[2], [4], [6]]


def test_the_review_finds_a_typing_error():
    review = ulprit.review_golden([-6.4432 if i == 1 else x for i, x in enumerate(TYPED)], dct, (RAMP,))
    assert (review.verdict, review.wrong) == ("bug", ((1,),))
    assert ulprit.review_golden([math.nan, *TYPED[1:]], dct, (RAMP,)).wrong == ((0,),)


def test_a_small_true_value_is_not_noise_where_the_reference_says_so():
    x = torch.tensor([2.0, -20.0])
    assert ulprit.review_golden([7.3891, 2.0612e-9], torch.exp, (x,)).noise == ()
    assert ulprit.review_golden([7.3891, 2.0612e-9], torch.exp, (x.double(),)).verdict == "inconclusive"


@pytest.mark.parametrize(
    "call",
    [([],), ("no numbers",), ("[1.5, ..., 2.5]",), ([[1.0], [1.0, 2.0]],), ([1.0], dct, (RAMP,)), ([1j],)],
)
def test_the_review_refuses(call):
    with pytest.raises(ulprit.UsageError):
        ulprit.review_golden(*call)


def test_a_review_without_a_reference_needs_no_framework():
    script = "import sys, ulprit; print(ulprit.review_golden([1.2345, 1e-8]).noise, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "((1,),) False\n"
