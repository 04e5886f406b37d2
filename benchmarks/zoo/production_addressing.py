"""Production kernels with one fault in an index, a length, a scalar or a shape."""

import math
from functools import partial

import torch
import torch.nn.functional as F

from .cases import BF16, F16, faults
from .production_parts import (
    INF,
    PAGE,
    angle_table,
    attend,
    backward_of,
    causal_backward_ref,
    cdiv,
    changed,
    flash,
    flash_backward,
    fma,
    mm,
    moe_inputs,
    moe_ref,
    neox,
    normal,
    qkv,
    qkv_do,
    rms,
    sorted_moe,
    spans,
)

CASES, faulty = faults()


def paged_inputs(dtype, batch=3, pages=4, d=32):
    table, lengths = (
        torch.randperm(batch * pages).reshape(batch, pages),
        torch.randint(1, pages * PAGE + 1, (batch,)),
    )
    return (
        normal(dtype, batch, 4, d),
        normal(dtype, batch * pages, PAGE, d),
        normal(dtype, batch * pages, PAGE, d),
        table,
        lengths,
    )


def beyond(lengths, n):
    return (torch.arange(n) >= lengths[:, None])[:, None]


def paged_ref(q, kc, vc, table, lengths):
    hide = beyond(lengths, table.shape[1] * PAGE)
    k, v = (c[table].flatten(1, 2).masked_fill(hide.mT, 0) for c in (kc, vc))
    return attend(q, k, v, hide).to(q.dtype)


@faulty(paged_ref, paged_inputs, F16, "wrong-region", changed(paged_inputs, {4: torch.tensor([32, 21, 64])}))
def paged_decode_full_last_page(q, kc, vc, table, lengths, *, fault=True):
    """The last page's length is taken as length % 16, so a full last page is dropped."""
    last = lengths % PAGE if fault else (lengths - 1) % PAGE + 1
    hide = beyond((cdiv(lengths, PAGE) - 1) * PAGE + last, table.shape[1] * PAGE)
    k, v = (c[table].flatten(1, 2).masked_fill(hide.mT, 0) for c in (kc, vc))
    return flash(q, k, v, hide)[0].to(q.dtype)


def dirty_pages(dtype):
    q, kc, vc, table, _ = paged_inputs(dtype)
    vc[table[0, 1], 9:] = math.nan
    return q, kc, vc, table, torch.tensor([25, 40, 7])


@faulty(paged_ref, paged_inputs, BF16, "special-values|wrong-region", dirty_pages)
def paged_decode_unmasked_values(q, kc, vc, table, lengths, *, fault=True):
    """Scores past the length are masked but V's slots are not, so NaN left in a recycled page gets in
    as 0 * NaN."""
    hide = beyond(lengths, table.shape[1] * PAGE)
    unread = beyond(cdiv(lengths, PAGE) * PAGE, hide.shape[-1]) if fault else hide
    return flash(q, kc[table].flatten(1, 2), vc[table].flatten(1, 2).masked_fill(unread.mT, 0), hide)[0].to(
        q.dtype
    )


def cascade_inputs(dtype, batch=3, prefix=24, suffix=16, d=32):
    k, v = normal(dtype, batch, prefix + suffix, d), normal(dtype, batch, prefix + suffix, d)
    return normal(dtype, batch, 4, d), k, v, prefix, torch.randint(1, suffix + 1, (batch,))


def cascade_ref(q, k, v, prefix, lengths):
    return attend(q, k, v, beyond(prefix + lengths, k.shape[1])).to(q.dtype)


@faulty(
    cascade_ref, cascade_inputs, F16, "special-values", changed(cascade_inputs, {4: torch.tensor([5, 0, 16])})
)
def cascade_merge_empty_suffix(q, k, v, prefix, lengths, *, fault=True):
    """An empty sequence reports a logsumexp of +inf, as FlashAttention 2 does, and the merge takes it
    at its word."""
    a, la = flash(q, k[:, :prefix], v[:, :prefix])
    b, lb = flash(q, k[:, prefix:], v[:, prefix:], beyond(lengths, k.shape[1] - prefix))
    lb = lb.masked_fill((lengths == 0)[:, None, None], INF if fault else -INF)
    top = torch.maximum(la, lb)
    wa, wb = (la - top).exp(), (lb - top).exp()
    return ((a * wa + b * wb) / (wa + wb)).to(q.dtype)


def embedding_inputs(dtype, tokens=32, vocab=256, d=16):
    return normal(dtype, tokens, d), torch.randint(0, vocab, (tokens,)), vocab


def embedding_backward_ref(dy, ids, vocab):
    return torch.zeros(vocab, dy.shape[1]).index_add(0, ids, dy.float() * dy.shape[1] ** 0.5).to(dy.dtype)


@faulty(
    embedding_backward_ref,
    embedding_inputs,
    BF16,
    "wrong-region",
    changed(embedding_inputs, {1: lambda i: i % 3}),
)
def embedding_backward_pair_conflict(dy, ids, vocab, *, fault=True):
    """Two tokens are loaded, updated and stored together, so a token repeated within a pair
    loses one update."""
    rows = dy.float() * dy.shape[1] ** 0.5
    if fault:
        lost = F.pad(ids[:-1] == ids[1:], (0, 1)) & (torch.arange(len(ids)) % 2 == 0)
        rows = rows.masked_fill(lost[:, None], 0)
    return torch.zeros(vocab, dy.shape[1]).index_add(0, ids.flip(0), rows.flip(0)).to(dy.dtype)


@faulty(
    moe_ref,
    moe_inputs,
    F16,
    "wrong-region|wrong-layout",
    changed(moe_inputs, {4: torch.tensor([[0, 3], [3, 2]] * 12)}),
)
def moe_idle_expert_shifts_weights(x, w1, w2, weight, ids, *, fault=True):
    """Weights are indexed by the segment's number, which is the expert's only while every
    expert has a token."""
    return sorted_moe(x, w1, w2, weight, ids, by_segment=fault)


def loss_inputs(dtype, tokens=32, vocab=128):
    return normal(dtype, tokens, vocab), torch.randint(0, vocab, (tokens,)), 0.1


def smoothed_ref(z, target, smoothing):
    def loss(z):
        return F.cross_entropy(z, target, label_smoothing=smoothing)

    return loss(z.float()), backward_of(loss, None, z.float())[0].to(z.dtype)


@faulty(
    smoothed_ref,
    loss_inputs,
    BF16,
    "wrong-region|wrong-formula",
    changed(loss_inputs, {1: lambda t: t.masked_fill(torch.arange(32) < 28, -100)}),
)
def smoothing_gradient_on_ignored_rows(z, target, smoothing, *, fault=True):
    """The smoothing term of the gradient is added after the ignore_index mask. The loss is right."""
    live, t, vocab = (target != -100)[:, None], target.clamp(min=0)[:, None], z.shape[1]
    logp, count = z.float().log_softmax(-1), live.sum()
    each = -(1 - smoothing) * logp.gather(1, t) - smoothing * logp.mean(-1, keepdim=True)
    dz = torch.where(live, logp.exp() - (1 - smoothing) * (torch.arange(vocab) == t), 0)
    dz = dz - smoothing / vocab * (1 if fault else live)
    return torch.where(live, each, 0).sum() / count, (dz / count).to(z.dtype)


def qk_inputs(dtype, n=24, half=16):
    return (
        normal(dtype, 4, n, 2 * half),
        normal(dtype, 1, n, 2 * half),
        torch.arange(n),
        *angle_table(n + 64, half),
        1e-6,
    )


def qk_norm_rope_ref(q, k, positions, cos, sin, eps):
    return tuple(neox(rms(x, eps), cos[positions], sin[positions]).to(x.dtype) for x in (q, k))


@faulty(
    qk_norm_rope_ref, qk_inputs, BF16, "wrong-region|wrong-formula", changed(qk_inputs, {2: lambda p: p + 5})
)
def qk_rope_keys_ignore_offset(q, k, positions, cos, sin, eps, *, fault=True):
    """Keys are rotated by their row in the batch, not their position: right for a prefill that
    starts at 0."""
    at = torch.arange(len(positions)) if fault else positions
    return neox(rms(q, eps), cos[positions], sin[positions]).to(q.dtype), neox(
        rms(k, eps), cos[at], sin[at]
    ).to(k.dtype)


def sandwich_inputs(dtype, m=8, n=128):
    return (
        normal(dtype, m, n),
        normal(dtype, m, n),
        normal(dtype, n, std=0.1),
        normal(dtype, n, std=0.1),
        1e-6,
    )


def sandwich_ref(x, residual, w1, w2, eps):
    z = residual.float() + rms(x, eps) * (1 + w1.float())
    return (rms(z, eps) * (1 + w2.float())).to(x.dtype), z.to(x.dtype)


@faulty(
    sandwich_ref,
    sandwich_inputs,
    F16,
    "wrong-formula|wrong-scale",
    changed(sandwich_inputs, {0: lambda x: x / 64, 4: 1e-5}),
)
def sandwich_norm_default_eps(x, residual, w1, w2, eps, *, fault=True):
    """eps is not passed on to the first of the two norms, which uses its default of 1e-6."""
    y = rms(x, 1e-6 if fault else eps)
    z = residual.float() + (y + y * w1.float())
    y = rms(z, eps)
    return (y + y * w2.float()).to(x.dtype), z.to(x.dtype)


def capped_inputs(dtype, heads=2, n=48, d=32):
    return *qkv_do(dtype, heads, n, d), 50.0


@faulty(
    causal_backward_ref,
    capped_inputs,
    BF16,
    "wrong-formula",
    changed(capped_inputs, {0: lambda q: q * 4, 4: 20.0}),
)
def softcap_backward_without_derivative(q, k, v, do, cap, *, fault=True):
    """Gradients only: dS lacks the factor 1 - tanh^2, which is near 1 for ordinary scores."""
    return flash_backward(q, k, v, do, cap, through_cap=not fault)


def window_inputs(dtype, heads=2, n=64, d=32):
    return *qkv(dtype, heads, n, d), 256


def outside_window(n, window):
    back = torch.arange(n)[:, None] - torch.arange(n)
    return (back < 0) | (back >= window)


def window_ref(q, k, v, window):
    return attend(q, k, v, outside_window(q.shape[1], window)).to(q.dtype)


@faulty(window_ref, window_inputs, BF16, "wrong-region", changed(window_inputs, {3: 16}))
def sliding_window_one_too_wide(q, k, v, window, *, fault=True):
    """The window is passed on as FlashAttention's left size, which does not count the token itself."""
    return flash(q, k, v, outside_window(q.shape[1], window + fault))[0].to(q.dtype)


def epilogue_inputs(dtype, m=16, k=64, n=32):
    return normal(dtype, m, k), normal(dtype, n, k, std=k**-0.5), normal(dtype, n), normal(dtype, m, n), 0.9


def epilogue_ref(x, w, bias, residual, alpha):
    y = alpha * mm(x, w.T)
    return (F.silu(y if bias is None else y + bias.float()) + residual.float()).to(x.dtype)


@faulty(epilogue_ref, epilogue_inputs, F16, "wrong-scale|wrong-formula", changed(epilogue_inputs, {2: None}))
def epilogue_without_bias_loses_alpha(x, w, bias, residual, alpha, *, fault=True):
    """alpha is applied in the same fma as the bias, and so not at all when the bias is None."""
    y = sum(mm(x[:, j], w[:, j].T) for j in spans(x.shape[1], 32))
    y = fma(y, alpha, bias.float()) if bias is not None else y if fault else y * alpha
    return (y * y.sigmoid() + residual.float()).to(x.dtype)


def shrink_inputs(dtype, tokens=64, k=64, rank=16):
    return normal(dtype, tokens, k), normal(dtype, rank, k, std=k**-0.5), 0.5


@faulty(
    lambda x, a, s: (mm(x, a.T) * s).to(x.dtype),
    shrink_inputs,
    BF16,
    "wrong-region",
    partial(shrink_inputs, tokens=48, rank=32),
)
def lora_shrink_tile_swizzle(x, a, scaling, *, fault=True):
    """Two sizes: the tile swizzle divides by GROUP_M in a short last group, which matters with
    2+ column tiles."""
    down, across = cdiv(len(x), 16), cdiv(len(a), 16)
    pid = torch.arange(down * across)
    first, local = pid // (4 * across) * 4, pid % (4 * across)
    height = (down - first).clamp(max=4)
    done = torch.zeros(down, across, dtype=torch.bool)
    done[first + local % height, local // (4 if fault else height)] = True
    done = done.repeat_interleave(16, 0).repeat_interleave(16, 1)[: len(x), : len(a)]
    return torch.where(done, mm(x, a.T) * scaling, 0).to(x.dtype)


def biased_inputs(dtype, batch=2, heads=2, n=24, d=16):
    return *(normal(dtype, batch, heads, n, d) for _ in range(3)), normal(dtype, batch, heads, n, n)


@faulty(
    lambda q, k, v, b: attend(q, k, v, bias=b).to(q.dtype),
    biased_inputs,
    F16,
    "wrong-layout|wrong-region",
    changed(biased_inputs, {3: lambda b: b[:, :1].clone()}),
)
def attention_bias_broadcast_over_heads(q, k, v, bias, *, fault=True):
    """The bias plane is (batch * heads + head) % planes: right for (B, H), (1, H) and (1, 1),
    wrong for (B, 1)."""
    if fault:
        planes = bias.flatten(0, 1)
        bias = planes[torch.arange(q.shape[0] * q.shape[1]) % len(planes)].unflatten(0, q.shape[:2])
    return flash(q, k, v, bias=bias)[0].to(q.dtype)


def rope_out_inputs(dtype, n=32, half=16):
    return normal(dtype, n, 2 * half), *angle_table(n, half), torch.zeros(n, 2 * half, dtype=dtype)


def rope_in_place(dtype):
    x, cos, sin, _ = rope_out_inputs(dtype)
    return x, cos, sin, x


@faulty(
    lambda x, c, s, out: out.copy_(neox(x, c, s)).clone(),
    rope_out_inputs,
    F16,
    "wrong-formula|wrong-region",
    rope_in_place,
)
def rope_out_aliases_input(x, cos, sin, out, *, fault=True):
    """The first half is stored before it is loaded again for the second: wrong only when out is x."""
    half, source = x.shape[1] // 2, x if fault else x.clone()
    out[:, :half] = source[:, :half].float() * cos - source[:, half:].float() * sin
    out[:, half:] = source[:, half:].float() * cos + source[:, :half].float() * sin
    return out.clone()
