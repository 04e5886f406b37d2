"""Stretches of a transformer as Hugging Face writes them, each with switches for the usual slips."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from ulprit._budget.judging import judge
from ulprit._check.checking import Standard
from ulprit._diagnosis import diagnosed

HEADS, KEY_HEADS, WIDTH, TOKENS = 6, 2, 16, 24


def without_kernel(output, reference, *args):
    """The report on an output that is at hand."""
    oracle = Standard.of(reference, (args, {})).oracle((args, {}))
    return diagnosed(None, oracle, judge(oracle, output, {}))


def tables(base, dtype, start=0):
    inverse = base ** (-torch.arange(0, WIDTH, 2) / WIDTH)
    angles = (inverse[None, :, None] @ torch.arange(start, start + TOKENS)[None, None].float()).mT
    angles = torch.cat([angles, angles], -1)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def rotate_half(x):
    a, b = x.chunk(2, -1)
    return torch.cat([-b, a], -1)


def rotate_neighbours(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


def repeat_kv(x):
    batch, heads, tokens, width = x.shape
    return (
        x[:, :, None].expand(batch, heads, HEADS // heads, tokens, width).reshape(batch, HEADS, tokens, width)
    )


class Attention(nn.Module):
    def __init__(self, dtype, fused=False, **slips):
        super().__init__()
        torch.manual_seed(0)
        for name, heads in zip("qkvo", (HEADS, KEY_HEADS, KEY_HEADS, HEADS), strict=True):
            layer = nn.Linear(HEADS * WIDTH, heads * WIDTH, bias=False, dtype=dtype)
            nn.init.normal_(layer.weight, std=(HEADS * WIDTH) ** -0.5)
            self.add_module(f"{name}_proj", layer)
        self.fused, self.slips = fused, slips

    def forward(self, x, cos=None, sin=None):
        slip = self.slips.get
        q, k, v = (
            p(x).unflatten(-1, (-1, WIDTH)).transpose(1, 2) for p in (self.q_proj, self.k_proj, self.v_proj)
        )
        if cos is None or slip("base"):
            cos, sin = tables(slip("base", 1e5), x.dtype)
        cos, sin, rotate = cos[:, None], sin[:, None], rotate_half
        if slip("neighbours"):
            cos, sin = (t[..., : WIDTH // 2].repeat_interleave(2, -1) for t in (cos, sin))
            rotate = rotate_neighbours
        q, k = (t * cos + rotate(t) * sin for t in (q, k))
        k, v = (t.repeat(1, HEADS // KEY_HEADS, 1, 1) if slip("tiled") else repeat_kv(t) for t in (k, v))
        shown = (
            torch.ones(TOKENS, TOKENS, dtype=torch.bool)
            .tril(slip("ahead", 0))
            .triu(1 - slip("window", TOKENS))
        )
        if self.fused:
            masked = slip("ahead") or slip("window")
            out = F.scaled_dot_product_attention(q, k, v, shown if masked else None, is_causal=not masked)
        else:
            mask = torch.where(shown, 0, torch.finfo(x.dtype).min).to(x.dtype)
            out = F.softmax(q @ k.mT * WIDTH**-0.5 + mask, -1, dtype=torch.float32).to(x.dtype) @ v
        out, weight = out.transpose(1, 2).flatten(2), self.o_proj.weight
        return F.linear(out, weight.T if slip("transposed") else weight)


def gelu_new(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def gelu_python(x):
    return x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0)))
