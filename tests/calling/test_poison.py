"""Fresh memory is poisoned while a kernel runs, and honest kernels of every kind do not notice."""

import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ulprit


@pytest.fixture
def x():
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(0)).half()


def silu(x):
    return F.silu(x.float()).to(x.dtype)


def report(kernel, reference, *args, **options):
    return ulprit.check(kernel, reference, args, raise_exception=False, **options)


ALLOCATORS = {
    "empty": lambda x: torch.empty(x.shape, dtype=x.dtype),
    "empty_like": torch.empty_like,
    "new_empty": lambda x: x.new_empty(x.shape),
    "empty_strided": lambda x: torch.empty_strided(x.shape, (1, 64), dtype=x.dtype),
    "numpy.empty": lambda x: torch.from_numpy(np.empty(x.shape, np.float16)),
    "numpy.empty_like": lambda x: torch.from_numpy(np.empty_like(x.numpy(), order="F")),
}


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_a_row_that_is_not_written(x, allocator):
    def kernel(x, rows=3):
        out = ALLOCATORS[allocator](x)
        out[:rows] = silu(x[:rows])
        return out

    ulprit.check(lambda x: kernel(x, 4), silu, (x,))
    found = report(kernel, silu, x)
    assert found.causes == ("unwritten-output",)
    assert "8 of the 32 elements of output 0, from [3, 0]" in found.diagnoses[0].evidence


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex64, torch.float8_e4m3fn])
def test_one_element_of_any_float(x, dtype):
    def kernel(x):
        out = torch.empty(32, dtype=dtype)
        out[1:] = x.flatten()[1:].to(dtype)
        return out

    found = report(kernel, lambda x: x.flatten().to(dtype), x)
    assert found.causes == ("unwritten-output",) and "1 of the 32 " in found.diagnoses[0].evidence


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.bool])
def test_no_integer_is_safe_to_leave_unwritten(dtype):
    def kernel(x, start=1):
        out = torch.empty_like(x)
        out[start:] = x[start:]
        return out

    for value in (0, 1, 0x5A, 0x7F):
        given = torch.tensor([value, 3, 0x5A]).to(dtype)
        ulprit.check(lambda x: kernel(x, 0), torch.clone, (given,))
        assert report(kernel, torch.clone, given).causes == ("unwritten-output",)


def test_an_accumulator_that_is_never_cleared(x):
    def kernel(x):
        total = torch.empty(len(x))
        for column in x.t():
            total += column
        return total.half()

    found = report(kernel, lambda x: x.float().sum(-1).half(), x)
    assert found.causes == ("unwritten-output",) and "With zeros there" in found.diagnoses[0].evidence


def test_other_faults_are_not_blamed_on_fresh_memory(x):
    calls = []

    def drifting(x):
        calls.append(None)
        return torch.empty_like(x).copy_(silu(x) * (1 + len(calls) % 2))

    for kernel in (drifting, lambda x: torch.empty_like(x).copy_(silu(x).log())):
        found = report(kernel, silu, x)
        assert found.verdict == "bug" and "unwritten-output" not in found.causes


def test_what_the_reference_leaves_unwritten_too_is_no_bug(x):
    def partial(x):
        out = torch.empty_like(x)
        out[:3] = silu(x[:3])
        return out

    assert report(partial, partial, x).verdict != "bug"


def test_a_backward_pass_and_a_custom_op(x):
    @torch.library.custom_op("ulprit_test::all_but_a_row", mutates_args=())
    def all_but_a_row(grad: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(grad)
        out[1:] = grad[1:] * 3
        return out

    class Triple(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * 3)
        backward = staticmethod(lambda _, grad: all_but_a_row(grad))

    found = report(Triple.apply, lambda x: x * 3, x, gradients=True)
    assert found.causes == ("unwritten-output",) and "gradient" in found.diagnoses[0].evidence


def test_other_threads_and_later_code_get_plain_memory(x):
    functions, seen = (np.empty, np.empty_like), []

    def allocate():
        # A block this large comes straight from the system, as zeros.
        seen.append((float(torch.empty(1 << 25)[-1]), float(np.empty(1 << 24)[-1])))

    def kernel(x):
        thread = threading.Thread(target=allocate)
        thread.start()
        thread.join()
        return silu(x)

    ulprit.check(kernel, silu, (x,))
    allocate()
    assert seen == [(0, 0)] * 2
    assert np.empty is functions[0] and np.empty_like is functions[1]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_kernels_get_no_fill_and_no_further_graphs(x, backend):
    graphs = []

    def compiler(graph, inputs):
        graphs.append(str(graph.graph))
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    def kernel(x):
        out = torch.empty_like(x)
        torch._dynamo.graph_break()
        return out.copy_(silu(x)) + torch.from_numpy(np.empty(1, np.float16)).fill_(0)

    torch._dynamo.reset()
    compiled = torch.compile(kernel, backend=compiler)
    ulprit.check(compiled, silu, (x,))
    first = list(graphs)
    ulprit.check(compiled, silu, (x,))
    assert graphs == first and first and not any("int16" in graph for graph in first)


@pytest.mark.slow
def test_higher_order_ops_and_transforms(x):
    ulprit.check(lambda x: torch.cond(x.sum() > 99, torch.neg, silu, (x,)), silu, (x,))
    ulprit.check(torch.vmap(lambda row: torch.empty_like(row).copy_(silu(row))), silu, (x,))
    ulprit.check(
        torch.func.grad(lambda x: (x * torch.ones(8) * 3).sum()), lambda x: torch.full_like(x, 3), (x,)
    )
