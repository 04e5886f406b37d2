"""Small models with the module paths of their pretrained namesakes, and ways to dump them."""

import functools
import math
from types import SimpleNamespace

import numpy_ports
import torch
import torch.nn.functional as F
from torch import nn

import ulprit

IDS = torch.randint(101, (1, 12), generator=torch.Generator().manual_seed(0))


class RMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(1 + torch.randn(width) / 8)

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


class Rotary(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("inv_freq", 1e5 ** -(torch.arange(0, width, 2) / width), persistent=False)

    def forward(self, x, start):
        angles = torch.arange(start, start + x.shape[1])[:, None] * self.inv_freq.float()
        angles = torch.cat([angles, angles], -1)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


class Attention(nn.Module):
    fused = False

    def __init__(self, width):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            nn.Linear(width, out, bias=False) for out in (width, width // 2, width // 2, width)
        )

    def forward(self, x, tables, cache):
        cos, sin = tables
        projections = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (p(x).unflatten(-1, (-1, cos.shape[-1])).transpose(1, 2) for p in projections)
        q, k = (t * cos + torch.cat([-t.chunk(2, -1)[1], t.chunk(2, -1)[0]], -1) * sin for t in (q, k))
        if cache is not None:
            k, v = cache[self] = (
                [torch.cat(p, 2) for p in zip(cache[self], (k, v), strict=True)] if self in cache else (k, v)
            )
        k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        shown = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
        if self.fused:
            mixed = F.scaled_dot_product_attention(q, k, v, shown)
        else:
            scores = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(~shown, -math.inf)
            mixed = scores.softmax(-1, torch.float32).to(q.dtype) @ v
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(width, 96, bias=False) for _ in range(2))
        self.act_fn, self.down_proj = nn.SiLU(), nn.Linear(96, width, bias=False)

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.input_layernorm, self.self_attn = RMSNorm(width), Attention(width)
        self.post_attention_layernorm, self.mlp = RMSNorm(width), Mlp(width)

    def forward(self, x, tables, cache):
        x = x + self.self_attn(self.input_layernorm(x), tables, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.embed_tokens, self.rotary_emb = nn.Embedding(101, width), Rotary(width // 4)
        self.layers, self.norm = nn.ModuleList(Layer(width) for _ in range(depth)), RMSNorm(width)

    def forward(self, ids, start, cache):
        x = self.embed_tokens(ids)
        tables = self.rotary_emb(x, start)
        for layer in self.layers:
            x = layer(x, tables, cache)
        return self.norm(x)


class Llama(nn.Module):
    def __init__(self, width=64, depth=2):
        super().__init__()
        self.model, self.lm_head = Decoder(width, depth), nn.Linear(width, 101, bias=False)
        self.config = SimpleNamespace(
            rms_norm_eps=1e-5,
            rope_parameters={"rope_theta": 1e5},
            num_attention_heads=4,
            num_hidden_layers=depth,
        )

    def forward(self, ids, start=0, cache=None):
        return {"logits": self.lm_head(self.model(ids, start, cache))}


def llama(dtype=torch.bfloat16, depth=2, fused=False):
    """The same weights at every call. RoPE's frequencies stay wide."""
    torch.manual_seed(0)
    model = Llama(depth=depth).eval()
    for name, weight in model.named_parameters():
        weight.data = (weight.data * (2 if "_proj" in name else 1)).to(dtype)
    for layer in model.model.layers:
        layer.self_attn.fused = fused
    return model


def numpy_dump(model, dtype="bfloat16", slips=()):
    return numpy_ports.Llama(model, dtype, slips)(IDS[0].tolist())


def hooked(model, *args):
    """Each module's output."""
    dump = {}

    def keep(name, module, args, output):
        dump[name] = output

    modules = [(name, module) for name, module in model.named_modules() if name]
    handles = [module.register_forward_hook(functools.partial(keep, name)) for name, module in modules]
    with torch.no_grad():
        model(*args)
    for handle in handles:
        handle.remove()
    return dump


def only(dump, *endings):
    return {name: value for name, value in dump.items() if name.endswith(endings)}


def judged(port, model, args=(IDS,), **options):
    return ulprit.check_model(port, model, args, raise_exception=False, **options)
