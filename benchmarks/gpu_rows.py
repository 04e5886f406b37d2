"""The kernels of gpu.py: each with its reference, its inputs and the faults that are planted in it."""

import contextlib
import math
import os
import runpy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from ulprit import Contract

EXAMPLES = Path(__file__).parents[1] / "examples"
HALVES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
MATMUL, CUDNN = torch.backends.cuda.matmul, torch.backends.cudnn


@dataclass(frozen=True)
class Fault:
    name: str
    kernel: Callable
    hidden: bool = False
    """Ordinary inputs need not show it, so only `stress` must find it."""
    by_switch: bool = False
    """It is the library's own arithmetic, chosen by a switch that some devices ignore."""


@dataclass(frozen=True)
class Row:
    name: str
    kernel: Callable
    reference: Callable
    inputs: Callable
    dtype: torch.dtype
    sizes: dict[str, int]
    """Of production; the generator's defaults are the small ones."""
    faults: Sequence[Fault] = ()
    contract: Contract | None = None
    gradients: bool = False
    without: Sequence[str] = ()


def edited(kernel, edit):
    """The kernel with `edit` applied to its first output of 16 bits or more."""

    def faulty(*args):
        result = kernel(*args)
        if isinstance(result, torch.Tensor):
            return edit(result)
        place = next(i for i, output in enumerate(result) if output.itemsize > 1)
        return *result[:place], edit(result[place]), *result[place + 1 :]

    return faulty


def too_large(kernel):
    return Fault("3% too large", edited(kernel, lambda y: (y.float() * 1.03).to(y.dtype)))


def without_tail(kernel, axis):
    def cut(y):
        tail = torch.arange(y.shape[axis] // 8 * 8, y.shape[axis], device=y.device)
        return y.index_fill(axis, tail, 0)

    return Fault("zeros after the last full 8", edited(kernel, cut), hidden=True)


def switched(kernel, owner, name, value):
    def run(*args):
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
            return kernel(*args)

    return run


def on_dense_copies(kernel):
    """For a kernel that takes one layout, is compiled anew for each, or works in place."""

    def copy(arg):
        return arg.clone(memory_format=torch.contiguous_format) if isinstance(arg, torch.Tensor) else arg

    return lambda *args: kernel(*map(copy, args))


def product(a, b):
    return (a.float() @ b.float()).to(a.dtype)


def matrices(dtype, m=16, n=32, k=256):
    return torch.randn(m, k).to(dtype), torch.randn(k, n).to(dtype)


def thin_matrices(dtype, m=8, n=16, k=4096):
    return matrices(dtype, m, n, k)


def one_by_one(a, b):
    """Split-K gone wrong: 256 parts, each added to the output in its own dtype."""
    out = a.new_zeros(len(a), b.shape[1])
    for left, right in zip(a.chunk(256, 1), b.chunk(256), strict=True):
        out += left @ right
    return out


def products():
    square, thin = {"m": 2048, "n": 2048, "k": 2048}, {"m": 16, "n": 128, "k": 65_536}
    narrow = switched(torch.mm, MATMUL, "allow_fp16_accumulation", True)
    for name, dtype in HALVES.items():
        faults = [too_large(torch.mm), without_tail(torch.mm, 1)]
        if dtype == torch.float16:
            faults.append(Fault("allow_fp16_accumulation", narrow, by_switch=True))
        yield Row(f"cublas {name}", torch.mm, product, matrices, dtype, square, faults)
        faults = [Fault("256 parts added in 16 bits", one_by_one)]
        yield Row(f"cublas split-k {name}", torch.mm, product, thin_matrices, dtype, thin, faults)
    exact, tf32 = (switched(torch.mm, MATMUL, "allow_tf32", value) for value in (False, True))
    faults = [Fault("allow_tf32", tf32, by_switch=True)]
    yield Row("cublas float32", exact, product, matrices, torch.float32, square, faults)
    faults, contract = [too_large(tf32)], Contract(tf32=True)
    yield Row("cublas tf32", tf32, product, matrices, torch.float32, square, faults, contract)


def fp8_product(a, b, row_scales, column_scales):
    return (a.float() @ b.float().T * row_scales * column_scales).bfloat16()


def fp8_matrices(dtype, m_tiles=1, n_tiles=2, k_tiles=16):
    """The libraries take only multiples of 16."""
    a, b = (torch.randn(16 * tiles, 16 * k_tiles).mul(32).to(dtype) for tiles in (m_tiles, n_tiles))
    return a, b, torch.rand(len(a), 1) / 32 + 0.01, torch.rand(1, len(b)) / 32 + 0.01


def scaled_mm(fast):
    def kernel(a, b, *scales):
        return torch._scaled_mm(a, b.T, *scales, out_dtype=torch.bfloat16, use_fast_accum=fast)

    return on_dense_copies(kernel)


def fp8_products(device):
    on_amd = device.type == "cuda" and torch.version.hip
    is_mi300 = on_amd and "gfx94" in torch.cuda.get_device_properties(device).gcnArchName
    dtype = torch.float8_e4m3fnuz if is_mi300 else torch.float8_e4m3fn
    sizes = {"m_tiles": 128, "n_tiles": 128, "k_tiles": 256}
    for name, fast in (("cublas fp8", False), ("cublas fp8 fast-accum", True)):
        kernel = scaled_mm(fast)
        faults, contract = [too_large(kernel)], Contract(tensor_cores=fast)
        yield Row(name, kernel, fp8_product, fp8_matrices, dtype, sizes, faults, contract)


def conv(x, w):
    return F.conv2d(x, w, padding=1)


def wide_conv(x, w):
    return conv(x.float(), w.float()).to(x.dtype)


def wrapping_conv(x, w):
    return F.conv2d(F.pad(x, (1, 1, 1, 1), "circular"), w)


def images(dtype, batch=1, channels=16, side=8):
    weight = torch.randn(channels, channels, 3, 3) / math.sqrt(9 * channels)
    return torch.randn(batch, channels, side, side).to(dtype), weight.to(dtype)


def convolutions():
    sizes = {"batch": 8, "channels": 128, "side": 56}
    faults = [Fault("the padding wraps around", wrapping_conv), without_tail(conv, 3)]
    for name, dtype in HALVES.items():
        yield Row(f"cudnn {name}", conv, wide_conv, images, dtype, sizes, faults, gradients=True)
    exact, tf32 = (switched(conv, CUDNN, "allow_tf32", value) for value in (False, True))
    faults = [Fault("allow_tf32", tf32, by_switch=True)]
    yield Row("cudnn float32", exact, wide_conv, images, torch.float32, sizes, faults)
    faults, contract = [too_large(tf32)], Contract(tf32=True)
    yield Row("cudnn tf32", tf32, wide_conv, images, torch.float32, sizes, faults, contract)


def attention(q, k, v):
    scores = q.float() @ k.float().mT / math.sqrt(q.shape[-1])
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    return (scores.masked_fill(future, -math.inf).softmax(-1) @ v.float()).to(q.dtype)


def sequences(dtype, heads=2, tokens=32):
    return tuple(torch.randn(1, heads, tokens, 64).to(dtype) for _ in range(3))


def fused_attention(backend):
    def kernel(q, k, v):
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    return on_dense_copies(kernel)


def with_small_key_gradient(kernel):
    def faulty(q, k, v):
        # The forward pass keeps its bits, since the second term is zero.
        return kernel(q, k.detach() + (k - k.detach()) * 0.875, v)

    return Fault("the keys' gradient 12% small", faulty)


def attentions():
    sizes = {"heads": 8, "tokens": 1024}
    for name in ("flash", "efficient", "cudnn"):
        kernel = fused_attention(getattr(SDPBackend, f"{name.upper()}_ATTENTION"))
        faults = [with_small_key_gradient(kernel), without_tail(kernel, 2)]
        for format, dtype in HALVES.items():
            label = f"attention {name} {format}"
            yield Row(label, kernel, attention, sequences, dtype, sizes, faults, gradients=True)


def rms_norm(x, weight, epsilon=1e-6):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)).to(x.dtype) * weight


def cross_entropy(logits, targets):
    return F.cross_entropy(logits.float(), targets, reduction="none")


def activations(dtype, tokens=16, width=256):
    return torch.randn(tokens, width).to(dtype), torch.randn(width).to(dtype)


def predictions(dtype, tokens=16, vocabulary=256):
    return torch.randn(tokens, vocabulary).to(dtype), torch.randint(vocabulary, (tokens,))


def compiled(function):
    """Compiles at the first call, since that loads the compiler."""
    built = []

    def kernel(*args):
        built[:] = built or [torch.compile(function, dynamic=True, fullgraph=True)]
        return built[0](*args)

    return on_dense_copies(kernel)


def compilations():
    dtype, kernel = torch.bfloat16, compiled(rms_norm)
    faults = [too_large(kernel), Fault("no epsilon", compiled(lambda x, w: rms_norm(x, w, 0)), hidden=True)]
    sizes = {"tokens": 2048, "width": 4096}
    yield Row("compile rms_norm", kernel, rms_norm, activations, dtype, sizes, faults, gradients=True)
    kernel, sizes = compiled(cross_entropy), {"tokens": 256, "vocabulary": 32_000}
    yield Row("compile cross_entropy", kernel, cross_entropy, predictions, dtype, sizes, [too_large(kernel)])


# (file, op, production sizes, the axis of the tokens)
TRITON_EXAMPLES = [
    ("test_activation", "silu_and_mul", {"num_tokens": 2048, "intermediate_size": 4096}, 0),
    ("test_norms", "rms_norm", {"num_tokens": 2048, "hidden_size": 4096}, 0),
    ("test_norms", "fused_add_rms_norm", {"num_tokens": 2048, "hidden_size": 4096}, 0),
    ("test_rotary", "rotary_embedding", {"num_tokens": 2048, "num_heads": 32, "pairs": 64}, 0),
    ("test_attention", "attention", {"num_tokens": 1024, "num_heads": 8}, 1),
    ("test_routing", "topk_routing", {"num_tokens": 2048, "num_experts": 256}, 0),
    ("test_quantisers", "per_token_fp8_quant", {"num_tokens": 2048, "hidden_size": 4096}, 0),
]


def raising(error):
    def function(*args, **sizes):
        raise error

    return function


def triton_examples():
    # Triton's interpreter truncates when it stores bfloat16, which is a bug of its own.
    dtype = torch.float16 if os.environ.get("TRITON_INTERPRET") == "1" else torch.bfloat16
    modules = {}
    for file, name, sizes, axis in TRITON_EXAMPLES:
        label = f"triton {name}"
        try:
            modules[file] = modules.get(file) or runpy.run_path(str(EXAMPLES / f"{file}.py"), run_name=file)
        except ImportError as error:
            yield Row(label, *[raising(error)] * 3, dtype, sizes)
            continue
        op = modules[file][name]
        kernel, reference = on_dense_copies(op.impls["triton"]), op.impls["native"].impl_fn
        faults = [too_large(kernel), without_tail(kernel, axis)]
        # These kernels hold a row in one block, and each long length would be compiled apart.
        yield Row(label, kernel, reference, op._input_generator, dtype, sizes, faults, without=["lengths"])


def rows(device):
    """Each is named for the library that serves it on CUDA."""
    yield from products()
    yield from fp8_products(device)
    yield from convolutions()
    yield from attentions()
    yield from compilations()
    yield from triton_examples()
