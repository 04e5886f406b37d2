"""What `check` hands to each side, what it leaves alone, and what it says when it cannot judge."""

import ctypes
import random
import threading

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ulprit


@pytest.fixture
def x():
    return torch.randn(8, 32, generator=torch.Generator().manual_seed(0)).half()


def softmax(x):
    return x.softmax(-1)


def report(kernel, reference, *args):
    return ulprit.check(kernel, reference, args, raise_exception=False)


@pytest.mark.parametrize(
    "view",
    [lambda x: x.t(), lambda x: x[1:, ::3], lambda x: x[:1].expand(4, -1)],
    ids=["t", "slice", "expand"],
)
def test_the_kernel_gets_a_copy_with_the_same_strides(x, view):
    given, seen = view(x), []

    def kernel(a):
        seen.append(a)
        return softmax(a)

    ulprit.check(kernel, softmax, (given,))
    assert (seen[0].stride(), seen[0].storage_offset()) == (given.stride(), given.storage_offset())
    assert seen[0].data_ptr() != given.data_ptr()


def test_a_kernel_that_ignores_strides_is_caught(x):
    assert report(lambda a: softmax(a.as_strided(a.shape, (8, 1))), softmax, x.t()).verdict == "bug"


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_numpy_kernel(x, dtype):
    given = x.numpy().astype(dtype)[::-1, ::2]

    def kernel(a, axis=-1):
        assert (type(a), a.strides) == (np.ndarray, given.strides)
        weights = np.exp(a.astype(np.float32))
        return (weights / weights.sum(axis, keepdims=True)).astype(dtype)

    ulprit.check(kernel, softmax, (given,))
    assert report(lambda a: kernel(a, 0), softmax, given).verdict == "bug"


def test_numpy_kernel_that_works_in_place(x):
    def kernel(a, factor=3):
        a *= factor

    def reference(a):
        a.mul_(3)

    given = x.numpy().copy()
    ulprit.check(kernel, reference, (given,))
    assert report(lambda a: kernel(a, 3.01), reference, given).verdict == "bug"
    assert np.array_equal(given, x.numpy())


def test_jax_kernel(x):
    jax = pytest.importorskip("jax")
    given = jax.numpy.asarray(x.numpy(), "bfloat16")
    kernel = jax.jit(lambda a: jax.nn.softmax(a.astype("float32")).astype(a.dtype), donate_argnums=0)
    ulprit.check(kernel, softmax, (given,))
    assert report(lambda a: kernel(a * 1.05), softmax, given).verdict == "bug"
    assert not given.is_deleted()


def test_compiled_functions_stay_compiled(x):
    calls = []

    def backend(graph, inputs):
        return lambda *args: calls.append(1) or graph(*args)

    compiled = torch.compile(lambda a: (a * 2).softmax(-1), backend=backend)
    ulprit.check(compiled, compiled, (x,))
    assert len(calls) == 1
    assert report(compiled, softmax, x).verdict == "bug"
    calls.clear()
    compiled(x)
    assert len(calls) == 1


def test_the_callers_tensors_are_left_alone(x):
    weight, counter = torch.ones(32, dtype=x.dtype, requires_grad=True), torch.zeros(1)
    weight.grad = gradient = torch.ones_like(weight)

    def kernel(a):
        return (a.mul_(3) * weight).detach()

    def reference(a):
        counter.add_(1)
        y = a.mul_(3) * weight
        y.sum().backward()
        return y

    before = x.clone()
    ulprit.check(kernel, reference, (x,))
    assert torch.equal(x, before) and x._version == 0
    assert counter == 0 and weight.grad is gradient and (gradient == 1).all()


def test_a_graph_that_the_caller_holds_still_works(x):
    weight = torch.ones(32, dtype=x.dtype, requires_grad=True)
    hidden = x * weight
    loss = hidden.square().sum()
    ulprit.check(lambda a: softmax(a * weight), lambda a: softmax(a * weight), (hidden,))
    loss.backward()
    torch.testing.assert_close(weight.grad, 2 * x.square().sum(0))


@pytest.mark.parametrize("draws", [False, True])
def test_random_state_is_left_alone(x, draws):
    generator = torch.Generator()

    def states():
        tensors = torch.get_rng_state().tolist(), generator.get_state().tolist()
        return tensors, np.random.get_state()[1].tolist(), np.random.get_state()[2], random.getstate()

    def function(a, generator):
        if draws:
            torch.rand(1), torch.rand(1, generator=generator), np.random.rand(), random.random()
        return softmax(a).topk(3)

    before = states()
    assert report(function, function, x, generator).verdict != "bug"
    assert states() == before


def test_a_kernel_that_changes_another_argument_is_a_bug(x):
    result = report(lambda a, b: b.add_(a), torch.add, x, x.clone())
    assert result.verdict == "bug" and "argument 1" in result.summary


@pytest.mark.parametrize(
    ("kernel", "ours", "theirs"),
    [
        (lambda a: softmax(a).t(), "32 x 8", "8 x 32"),
        (lambda a: softmax(a)[None], "1 x 8 x 32", "float16, 8 x 32"),
        (lambda a: softmax(a).float(), "float32", "float16"),
        (lambda a: (softmax(a), a), "2", "1"),
        (lambda a: None, "None", "float16"),
    ],
)
def test_a_wrong_shape_dtype_or_count_names_both_sides(x, kernel, ours, theirs):
    result = report(kernel, softmax, x)
    given, wanted = result.summary.split("but the reference")
    assert result.verdict == "bug" and ours in given and theirs in wanted


def raw_write(a):
    y, source = torch.zeros_like(a), a + 1
    ctypes.memmove(y.untyped_storage().data_ptr(), source.untyped_storage().data_ptr(), y.nbytes)
    return y + a


def in_thread(work):
    def reference(a):
        box = [a * 1]
        thread = threading.Thread(target=work, args=(box,))
        thread.start()
        thread.join()
        return box[-1] + a

    return reference


@torch.library.custom_op("ulprit_test::through_numpy", mutates_args=())
def through_numpy(a: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.exp(a.numpy())).clone()


@torch.library.custom_op("ulprit_test::through_memory", mutates_args=())
def through_memory(a: torch.Tensor) -> torch.Tensor:
    y = torch.empty_like(a)
    ctypes.memmove(y.untyped_storage().data_ptr(), a.untyped_storage().data_ptr(), y.nbytes)
    return y


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(context, a):
        context.result = a.exp()
        return context.result.clone()

    @staticmethod
    def backward(context, grad):
        return grad * torch.from_numpy(context.result.numpy() + 0)


UNFOLLOWABLE = {
    "dropout": (lambda a: F.dropout(a, 0.5), "random"),
    "noise": (lambda a: a + torch.randn_like(a), "random"),
    "seeded noise": (
        lambda a: a + torch.randn(32, generator=torch.Generator().manual_seed(0)).half(),
        "random",
    ),
    "python noise": (lambda a: a * random.random(), "random"),
    "numpy noise": (lambda a: a + torch.from_numpy(np.random.rand(32)).half(), "random"),
    "numpy": (lambda a: torch.from_numpy(np.exp(a.numpy())), "numpy"),
    "custom op": (through_numpy, "numpy"),
    "numpy in a backward pass": (
        lambda a: torch.autograd.grad(Exp.apply(a.requires_grad_()), a, a)[0],
        "numpy",
    ),
    "custom op that writes memory": (through_memory, "custom op ulprit_test.through_memory"),
    "raw write": (raw_write, "raw memory"),
    "thread writes": (in_thread(lambda box: box[0].exp_()), "thread"),
    "sparse": (lambda a: (a.to_sparse() * 3).to_dense(), "sparse"),
    "float64": (lambda a: a.double().exp(), "loat64"),
}


@pytest.mark.parametrize("name", UNFOLLOWABLE)
@pytest.mark.parametrize("factor", [1, 2])
def test_what_cannot_be_followed_is_inconclusive(x, name, factor):
    reference, reason = UNFOLLOWABLE[name]
    with pytest.raises(AssertionError, match=reason) as raised:
        ulprit.check(lambda a: reference(a) * factor, reference, (x,))
    assert raised.value.report.verdict == "inconclusive"


def test_a_kernel_that_matches_only_the_visible_ops_does_not_pass(x):
    assert report(lambda a: a.clone(), raw_write, x).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("reference", "reason"),
    [
        (in_thread(lambda box: box.append(box[0].exp())), "thread"),
        (lambda a: a * np.random.default_rng().random(), "random"),
    ],
)
def test_a_value_from_nowhere_convicts_no_kernel(x, reference, reason):
    result = report(torch.exp, reference, x)
    assert result.verdict == "inconclusive" and reason in result.summary


def test_dropout_that_is_switched_off_is_not_random(x):
    ulprit.check(softmax, lambda a: F.dropout(softmax(a), 0.5, training=False), (x,))


def test_a_gradient_without_memory(x):
    ulprit.check(torch.sgn, torch.sgn, (x,), gradients=True)


def test_float64_inside_the_reference_is_fine(x):
    def reference(a):
        return softmax(a.double()).half()

    ulprit.check(softmax, reference, (x,))
    assert report(lambda a: softmax(a.bfloat16()).half(), reference, x).verdict == "bug"


@pytest.mark.parametrize("side", ["kernel", "reference"])
def test_an_exception_is_the_users_own_and_leaves_no_mode_behind(x, side):
    functions = {"kernel": softmax, "reference": softmax, side: lambda a: a.softmax(5)}
    with pytest.raises(IndexError, match="Dimension out of range"):
        ulprit.check(**functions, args=(x,))
    assert not torch._C._len_torch_dispatch_stack() and not torch._C._len_torch_function_stack()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"args": torch.ones(2)}, r"write \(x,\)"),
        ({"kwargs": [1]}, "kwargs must be a dict"),
        ({"kernel": None}, "kernel must be"),
        ({"reference": 3}, "reference must be"),
        ({"contract": "tf32"}, "contract must be"),
        ({"seed": -1}, "seed must be"),
        ({"args": (torch.ones(2, device="meta"),)}, "meta tensor"),
    ],
)
def test_misuse(x, change, message):
    with pytest.raises(ulprit.UsageError, match=message):
        ulprit.check(**{"kernel": softmax, "reference": softmax, "args": (x,)} | change)
