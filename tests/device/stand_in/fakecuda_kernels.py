"""The stand-in's `torch.cuda`, and its kernels for the ops that only CUDA has or takes with other arguments.

They share no code with ulprit's formulas, and most rest on PyTorch's CPU kernels.
"""

import math

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

aten, has = torch.ops.aten, torch._C._dispatch_has_kernel_for_dispatch_key
generator = torch.Generator()
torch.ops.fakecuda.use_generator(generator)
PATCHES = {
    "mem_get_info": lambda device=None: (16 << 30, 16 << 30),
    "_initialized": True,
    "_lazy_init": lambda: None,
    "_lazy_call": lambda f, **_: f(),
    "default_generators": (generator,),
    "is_available": lambda: True,
    "device_count": lambda: 1,
    "current_device": lambda: 0,
    "synchronize": lambda *_: None,
    "_exchange_device": lambda _: 0,
    "_maybe_exchange_device": lambda _: 0,
    "is_bf16_supported": lambda *_, **__: True,
    "get_device_name": lambda *_: "stand-in",
    "get_device_capability": lambda *_: (9, 0),
    "is_current_stream_capturing": lambda: False,
}
vars(torch.cuda).update(PATCHES)
for name in ("_lazy_init", "_lazy_call", "current_device", "device_count"):
    setattr(torch.cuda.random, name, PATCHES[name])

LIBRARY, OWN = torch.library.Library("aten", "IMPL"), set()


def kernel(name):
    def register(function):
        OWN.add(name)
        LIBRARY.impl(name, function, "CUDA")
        return function

    return register


def moved(value, device):
    if isinstance(value, (tuple, list)):
        return type(value)(moved(item, device) for item in value)
    return value.to(device) if isinstance(value, torch.Tensor) else value


def via_host(name):
    def register(function):
        kernel(name)(lambda *args, **kwargs: moved(function(*moved(args, "cpu"), **kwargs), "cuda"))
        return function

    return register


def choose_attention(itemsize, ndim, masked):
    enabled = torch.backends.cuda
    able = {
        SDPBackend.FLASH_ATTENTION: ndim == 4
        and itemsize == 2
        and not masked
        and enabled.flash_sdp_enabled(),
        SDPBackend.EFFICIENT_ATTENTION: ndim == 4 and itemsize < 8 and enabled.mem_efficient_sdp_enabled(),
        SDPBackend.CUDNN_ATTENTION: ndim == 4 and itemsize == 2 and enabled.cudnn_sdp_enabled(),
        SDPBackend.MATH: enabled.math_sdp_enabled(),
    }
    if not any(able.values()):
        raise RuntimeError("No available kernel. Aborting execution.")
    return next(backend.value for backend in able if able[backend])


CHOICE = torch.library.Library("fakecuda", "IMPL")
CHOICE.impl("choose_attention", choose_attention, "CompositeExplicitAutograd")
attend = aten._scaled_dot_product_flash_attention_for_cpu
attend_backward = aten._scaled_dot_product_flash_attention_for_cpu_backward


def seed():
    return torch.zeros((), dtype=torch.int64)


def from_the_end(q, k, causal):
    """FlashAttention 2 lines a causal mask up with the last key."""
    rows, columns = q.shape[2], k.shape[2]
    return q.new_full((rows, columns), -math.inf).triu(1 + columns - rows) if causal else None


@via_host("_scaled_dot_product_flash_attention")
def flash(q, k, v, p=0.0, causal=False, debug=False, *, scale=None):
    out, lse = attend(q, k, v, attn_mask=from_the_end(q, k, causal), scale=scale)
    state = torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
    return out, lse, None, None, q.shape[2], k.shape[2], *state, q.new_empty(0)


@via_host("_scaled_dot_product_flash_attention_backward")
def flash_backward(g, q, k, v, out, lse, cq, ck, mq, mk, p, causal, *state, scale=None):
    return attend_backward(
        g, q, k, v, out, lse, 0.0, False, attn_mask=from_the_end(q, k, causal), scale=scale
    )


@via_host("_scaled_dot_product_efficient_attention")
def efficient(q, k, v, bias, keeps, p=0.0, causal=False, *, scale=None):
    out, lse = attend(q, k, v, 0.0, causal, attn_mask=bias, scale=scale)
    padded = F.pad(lse, (0, -q.shape[2] % 32), value=math.inf) if keeps else lse[..., :0]
    return out, padded, seed(), seed()


@via_host("_scaled_dot_product_efficient_attention_backward")
def efficient_backward(g, q, k, v, bias, out, lse, s, offset, p, wanted, causal=False, *, scale=None):
    lse = lse[..., : q.shape[2]]
    grads = attend_backward(g, q, k, v, out, lse, 0.0, causal, attn_mask=bias, scale=scale)
    if not wanted[3]:
        return *grads, None
    weights = (q.float() @ k.float().mT * (scale or q.shape[-1] ** -0.5) + bias).softmax(-1)
    return *grads, aten._softmax_backward_data(g.float() @ v.float().mT, weights, -1, torch.float32).to(
        q.dtype
    )


@via_host("_scaled_dot_product_cudnn_attention")
def cudnn(q, k, v, bias, keeps, p=0.0, causal=False, debug=False, *, scale=None):
    out, lse = attend(q, k, v, 0.0, causal, attn_mask=bias, scale=scale)
    return out, lse[..., None], None, None, q.shape[2], k.shape[2], seed(), seed(), None


@via_host("_scaled_dot_product_cudnn_attention_backward")
def cudnn_backward(g, q, k, v, out, lse, s, offset, bias, cq, ck, mq, mk, p, causal, *, scale=None):
    return attend_backward(g, q, k, v, out, lse[..., 0], 0.0, causal, attn_mask=bias, scale=scale)


for name in ("_softmax", "_log_softmax"):
    forward, backward = getattr(aten, name), getattr(aten, f"{name}_backward_data")
    via_host(name)(lambda x, dim, wide, op=forward: op(x.float() if wide else x, dim, False))
    via_host(f"{name}_backward_data")(lambda g, y, dim, dtype, op=backward: op(g, y, dim, g.dtype).to(dtype))


def tf32(x):
    return ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


@via_host("mm")
def mm(a, b):
    if a.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        a, b = tf32(a), tf32(b)
    return (a.float() @ b.float()).to(a.dtype) if a.itemsize == 2 else a @ b


@via_host("convolution")
def convolution(x, w, *rest):
    """cuDNN uses TF32 unless it is told not to."""
    if x.dtype == torch.float32 and torch.backends.cudnn.conv.fp32_precision == "tf32":
        x, w = tf32(x), tf32(w)
    return aten.convolution(x, w, *rest)


for name in ("mm.dtype", "bmm.dtype"):
    via_host(name)(lambda a, b, dtype: (a.float() @ b.float()).to(dtype))
for name, op in (("addmm.dtype", torch.addmm), ("baddbmm.dtype", torch.baddbmm)):
    via_host(name)(lambda c, a, b, dtype, op=op, **k: op(c.float(), a.float(), b.float(), **k).to(dtype))
via_host("sum.dim_IntList")(lambda x, dim, keepdim=False, dtype=None: x.sum(dim, keepdim, dtype=dtype))


@via_host("_convert_weight_to_int4pack")
def pack_int4(pairs, tiles):
    return torch._convert_weight_to_int4pack_for_cpu(
        torch.stack([pairs >> 4, pairs & 15], -1).flatten(1).int(), tiles
    )


@via_host("_weight_int4pack_mm")
def int4_mm(x, packed, group, scales):
    return torch._weight_int4pack_mm_for_cpu(x.float(), packed, group, scales.float()).to(x.dtype)


@via_host("_fused_rms_norm")
def rms_norm(x, shape, weight, eps):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    rstd = (wide.square().mean(list(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    return (wide * rstd * (1 if weight is None else weight)).to(x.dtype), rstd


@via_host("_fused_rms_norm_backward")
def rms_norm_backward(g, x, shape, rstd, weight, wanted):
    unit, scaled = x * rstd, g.to(rstd.dtype) * (1 if weight is None else weight)
    dx = (scaled - unit * (scaled * unit).mean(list(range(-len(shape), 0)), keepdim=True)) * rstd
    grads = dx, (g * unit).reshape(-1, *shape).sum(0)
    return tuple(grad.to(x.dtype) if want else None for grad, want in zip(grads, wanted, strict=True))


def batch_norm_backward(x, g, weight, mean, var, saved_mean, saved_var, eps, reserve=None):
    return aten.native_batch_norm_backward(
        g, x, weight, mean, var, saved_mean, saved_var, True, eps, [True] * 3
    )


kernel("cudnn_batch_norm")(lambda x, *rest: (*aten.native_batch_norm(x, *rest), x.new_empty(0).byte()))
kernel("miopen_batch_norm")(lambda *args: aten.native_batch_norm(*args))
kernel("cudnn_batch_norm_backward")(batch_norm_backward)
kernel("miopen_batch_norm_backward")(batch_norm_backward)


def narrowed(like, *tensors):
    return tuple(t.to(like.dtype) for t in tensors)


@via_host("_thnn_fused_lstm_cell")
def lstm_cell(a, b, c, a_bias=None, b_bias=None):
    i, f, g, o = (a.float() + b + (0 if a_bias is None else a_bias.float() + b_bias)).chunk(4, 1)
    gates = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    new = gates[1] * c + gates[0] * gates[2]
    return narrowed(c, gates[3] * new.tanh(), new, torch.cat(gates, 1))


@via_host("_thnn_fused_lstm_cell_backward_impl")
def lstm_cell_backward(dh, dc, c, new, workspace, has_bias):
    (i, f, g, o), squashed = workspace.float().chunk(4, 1), new.float().tanh()
    dh, dc = (torch.zeros_like(i) if d is None else d.float() for d in (dh, dc))
    dc = dc + aten.tanh_backward(dh * o, squashed)
    sigmoid = aten.sigmoid_backward
    parts = sigmoid(dc * g, i), sigmoid(dc * c, f), aten.tanh_backward(dc * i, g), sigmoid(dh * squashed, o)
    gates, dc = narrowed(c, torch.cat(parts, 1), dc * f)
    return gates, dc, gates.sum(0) if has_bias else None


@via_host("_thnn_fused_gru_cell")
def gru_cell(a, b, h, a_bias=None, b_bias=None):
    a, b = ((x.float() + (0 if bias is None else bias)).chunk(3, 1) for x, bias in ((a, a_bias), (b, b_bias)))
    r, z = (a[0] + b[0]).sigmoid(), (a[1] + b[1]).sigmoid()
    n = torch.addcmul(a[2], r, b[2]).tanh()
    return narrowed(h, n.lerp(h.float(), z), torch.cat([r, z, n, h.float(), b[2]], 1))


@via_host("_thnn_fused_gru_cell_backward")
def gru_cell_backward(dh, workspace, has_bias):
    (r, z, n, h, hn), g = workspace.float().chunk(5, 1), dh.float()
    dn = aten.tanh_backward(g * (1 - z), n)
    dr, dz = aten.sigmoid_backward(dn * hn, r), aten.sigmoid_backward(g * (h - n), z)
    a, b, dh = narrowed(dh, torch.cat([dr, dz, dn], 1), torch.cat([dr, dz, dn * r], 1), g * z)
    return a, b, dh, *((a.sum(0), b.sum(0)) if has_bias else (None, None))


@via_host("cudnn_convolution_relu")
def convolution_relu(x, w, *rest):
    return F.conv2d(x, w, *rest).relu()


kernel("record_stream")(lambda *_: None)
NAMES = [n.removeprefix("aten::") for n in torch._C._dispatch_get_all_op_names() if n.startswith("aten::")]
ON_HOST = [n for n in NAMES if n not in OWN and not has(f"aten::{n}", "CUDA") and has(f"aten::{n}", "CPU")]
torch.ops.fakecuda.run_on_host([*ON_HOST, "copy_", "convolution_backward"])


def clone_storage(storage, plain=torch.UntypedStorage.clone):
    """The constructor of a CUDA storage is compiled out of a CPU build."""
    if not storage.is_cuda:
        return plain(storage)
    return torch.empty(0, dtype=torch.uint8, device="cuda").set_(storage).clone().untyped_storage()


torch.UntypedStorage.clone = clone_storage
