"""Kernels as people call them: scratch arguments, other dtypes, modules, and outputs in any container."""

import collections
import dataclasses
import functools
import types

import numpy as np
import pytest
import torch
from torch.utils import _pytree

import ulprit
from ulprit import UsageError


def randn(*shape, dtype=torch.float16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def check(kernel, reference, *args, **options):
    return ulprit.check(kernel, reference, args, raise_exception=False, diagnose=False, **options)


def triple(x):
    return x * 3


class Holder:
    def __init__(self, value):
        self.value, self.owner, self.label = value, self, "cache"


class Slotted:
    __slots__ = ("__value",)

    def __init__(self, value):
        self.__value = value


class Registered:
    """Callable, so only its registration opens it."""

    def __init__(self, value):
        self.value = value

    def __call__(self):
        return self.value


_pytree.register_pytree_node(Registered, lambda r: ([r.value], None), lambda items, _: Registered(*items))


@dataclasses.dataclass
class Record:
    label: str


class Table(dict):
    pass


def beside(container, value):
    container.extra = value
    return container


BOXES = [
    lambda y: beside(Record("cache"), y),
    lambda y: beside(Table(), y),
    lambda y: collections.deque([y]),
    lambda y: types.SimpleNamespace(y=y),
    Holder,
    Slotted,
    Registered,
]


@pytest.mark.parametrize("box", BOXES)
def test_a_tensor_in_any_container_is_judged(box):
    def reference(x):
        return x * 2, box(x * 3)

    def zeroing(x):
        return x * 2, box((x * 3).index_fill(0, torch.arange(10, 50), 0))

    assert check(reference, reference, randn(64, 64)).ok
    assert [output.verdict for output in check(zeroing, reference, randn(64, 64)).outputs] == [
        "rounding",
        "bug",
    ]


def test_what_cannot_be_opened_is_inconclusive_by_name():
    def lazy(x):
        return x * 2, (row * 3 for row in x)

    report = check(lazy, lazy, randn(4, 8))
    assert report.verdict == "inconclusive" and "output 1 (generator" in report.summary
    assert check(lambda x: (x, lazy(x)[1]), lazy, randn(4, 8)).verdict == "bug"


def test_a_tensor_inside_an_argument_is_copied_and_judged():
    def append(cache, x, factor=1):
        cache.value[2] = x * factor

    cache = Holder(torch.zeros(4, 8).half())
    assert check(append, append, cache, randn(8)).ok and not cache.value.any()
    assert check(lambda cache, x: append(cache, x, 2), append, cache, randn(8)).verdict == "bug"


def test_an_argument_without_tensors_stays_the_same_object():
    settings, seen = Holder(0.5), []
    assert check(lambda x, s: seen.append(s) or x * s.value, lambda x, s: x * s.value, randn(8), settings).ok
    assert seen[0] is settings


def test_a_missing_output_is_named():
    x = torch.arange(8.0)
    report = ulprit.budget(lambda x: {"attn": x / 3, "mlp": x / 7}, (x,)).judge({"attn": x / 3})
    assert report.verdict == "bug" and "lack mlp" in report.summary


@pytest.mark.parametrize("scratch", ["x", ["x"], [0], (-1,)])
def test_a_scratch_argument_is_not_judged(scratch):
    def in_place(x):
        return x.mul_(3).clone()

    assert check(in_place, triple, randn(8, 64), overwrites=scratch).ok
    assert check(triple, in_place, randn(8, 64), overwrites=scratch).ok
    assert check(lambda x: in_place(x) * 2, triple, randn(8, 64), overwrites=scratch).verdict == "bug"


def test_a_changed_argument_is_a_bug_beside_judged_numbers():
    report = check(lambda x: x.mul_(3).clone(), triple, randn(8, 64))
    assert report.summary == "the kernel changes argument 0 (x), which the reference leaves alone"
    assert [(o.name, o.verdict) for o in report.outputs] == [("output 0", "rounding"), ("argument 0", "bug")]
    assert "overwrites=['x']" in str(report)


def test_a_reference_that_changes_its_argument_is_named_as_the_one_that_does():
    def reference(q, k):
        q *= 0.25
        return q * k

    report = ulprit.check(lambda q, k: q * 0.25 * k, reference, (randn(8), randn(8)), raise_exception=False)
    assert report.verdict == "bug" and report.summary.startswith("the reference changes argument 0 (q)")
    assert not report.causes and "overwrites=['q']" in str(report)


@pytest.mark.parametrize(
    ("given", "stated"), [(torch.float32, torch.float16), (torch.float16, torch.float32)]
)
def test_another_dtype_is_judged_at_the_coarser_precision(given, stated):
    def mean(dtype, factor=1):
        return lambda x: (x.float().square().mean(-1) * factor).to(dtype)

    report = check(mean(given), mean(stated), randn(8, 64))
    assert report.verdict == "bug" and report.outputs[0].outside == 0 and "check_dtype=False" in str(report)
    assert check(mean(given), mean(stated), randn(8, 64), check_dtype=False).ok
    assert check(mean(given, 1.01), mean(stated), randn(8, 64), check_dtype=False).verdict == "bug"


def test_indices_may_be_of_another_width():
    x = randn(8, 64, dtype=torch.float32)
    assert check(lambda x: x.argmax(-1).int(), lambda x: x.argmax(-1), x, check_dtype=False).ok
    assert not check(lambda x: x.argmin(-1).int(), lambda x: x.argmax(-1), x, check_dtype=False).ok


def test_a_pass_that_is_blunter_than_asked_is_inconclusive():
    x = randn(8, 64)
    assert check(torch.exp, torch.exp, x, resolution=0.01).ok
    assert check(torch.exp, torch.exp, x, resolution=1e-7).verdict == "inconclusive"
    assert check(torch.exp2, torch.exp, x, resolution=1e-7).verdict == "bug"


@pytest.mark.parametrize(
    "options",
    [
        {"overwrites": ["y"]},
        {"overwrites": [1]},
        {"overwrites": [1.5]},
        {"resolution": -1},
        {"resolution": float("nan")},
        {"resolution": "1%"},
        {"check_dtype": "no"},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        check(triple, triple, randn(4), **options)


@pytest.mark.parametrize("dtype", ["int8", torch.bool, "float8_e8m0fnu", "fp17", 16])
def test_a_working_dtype_is_a_float_format(dtype):
    with pytest.raises(UsageError):
        ulprit.Contract(working_dtype=dtype)


@pytest.mark.parametrize("x", [np.ones((4, 8), np.float16), torch.ones(4, 8)])
def test_a_numpy_reference_is_told_to_be_pytorch(x):
    with pytest.raises(UsageError, match="References are PyTorch code"):
        check(triple, lambda x: x.astype(np.float32), x)


def test_a_reference_that_numpy_can_run_is_told_so_too():
    report = check(np.sum, lambda x: np.asarray(x).sum(), np.ones(8, np.float32))
    assert report.verdict == "inconclusive" and "references are PyTorch code" in report.summary
    with pytest.raises(UsageError, match="References are PyTorch code"):
        check(torch.sum, lambda x: np.sum(x, axis=0), randn(8))


def test_options_may_be_numpy_numbers():
    assert check(triple, triple, randn(8, 64), resolution=np.float32(0.1), overwrites=np.arange(1)).ok


class Gain(torch.nn.Module):
    def __init__(self, name="gain", learns=True):
        super().__init__()
        self.register_parameter(name, torch.nn.Parameter(torch.linspace(1, 2, 64)))
        self.learns = learns

    def forward(self, x):
        (gain,) = self.parameters()
        return x * (gain if self.learns else gain.detach())


@pytest.mark.parametrize("wrap", [lambda m: m, torch.nn.Sequential, lambda m: m.forward])
@pytest.mark.parametrize("name", ["gain", "weight"])
def test_the_gradients_of_parameters_are_judged(wrap, name):
    x = randn(8, 64, dtype=torch.float32)
    assert check(wrap(Gain(name)), Gain(), x, gradients=True).outputs[-1].verdict == "rounding"
    report = check(wrap(Gain(name, learns=False)), Gain(), x, gradients=True)
    assert report.verdict == "bug" and "gradient of parameter gain" in report.summary


def test_a_function_is_judged_on_the_parameters_that_it_uses():
    x, module = randn(8, 64, dtype=torch.float32), Gain()
    doubled = check(lambda x: x * (2 * module.gain - module.gain.detach()), module, x, gradients=True)
    assert doubled.verdict == "bug" and "gain" in doubled.summary
    apart = check(lambda x: x * torch.linspace(1, 2, 64), module, x, gradients=True)
    assert apart.ok and "Not judged" in apart.notes[0] and "gain" in apart.notes[0]


def calling(module):
    return lambda x: module(x)


def through_an_attribute(module):
    suite = types.SimpleNamespace(layers=[module], unused=Gain("other"))
    return lambda x: suite.layers[0](x)


def through_a_helper(module):
    def helper(x, layer=module):
        return layer(x)

    return torch.enable_grad()(lambda x: helper(x))


class Halved(Gain):
    def forward(self, x):
        return x * ((self.gain + self.gain.detach()) / 2)


@pytest.mark.parametrize("wrap", [calling, functools.partial, through_an_attribute, through_a_helper])
def test_a_module_is_found_behind_a_function(wrap):
    x = randn(8, 64, dtype=torch.float32)
    for kernel, reference in ((wrap, wrap), (wrap, lambda m: m), (lambda m: m, wrap)):
        report = check(kernel(Gain()), reference(Gain()), x, gradients=True)
        assert report.ok and report.outputs[-1].name == "gradient of parameter gain"
        report = check(kernel(Halved()), reference(Gain()), x, gradients=True)
        assert report.verdict == "bug" and "gradient of parameter gain" in report.summary


def test_a_parameter_that_the_reference_only_reads_is_not_judged():
    x, module = randn(8, 64, dtype=torch.float32), Gain()
    assert check(module, lambda x: x * module.gain.detach(), x, gradients=True).ok


def test_a_module_among_the_arguments_has_its_gradients_judged():
    x = randn(8, 64, dtype=torch.float32)
    report = check(lambda m, x: x * m.gain.detach(), lambda m, x: m(x), Gain(), x, gradients=True)
    assert report.verdict == "bug" and "gain of argument 0" in report.summary


def test_a_table_needs_no_float_argument():
    table = torch.nn.Embedding(16, 8)
    report = check(table, table, torch.tensor([1, 3, 3]), gradients=True)
    assert report.ok and report.outputs[1].name == "gradient of parameter weight"


def test_rms_grows_with_the_error():
    x = torch.linspace(1, 2, 256)
    budget = ulprit.budget(torch.exp, (x,))
    small, large = (budget.judge(x.exp() * factor).outputs[0].rms for factor in (1.001, 2))
    assert large == pytest.approx(1000 * small, rel=0.01)
