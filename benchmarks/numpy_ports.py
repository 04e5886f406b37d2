"""Llama, GPT-2 and BERT in NumPy, written as an engine would be, with slips that can be switched on.

Each kernel computes in float32 and rounds once, when it stores. None shares code with the PyTorch models.
"""

import math

import ml_dtypes
import numpy as np
from scipy.special import erf

STORAGE = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


class Port:
    """`slips` is a set of (slip, module path). Calling it gives its tensors by module path, as float32."""

    def __init__(self, model, dtype, slips=()):
        self.weights, self.config = model.state_dict(), model.config
        self.dtype, self.slips, self.dump = STORAGE[dtype], set(slips), {}

    def store(self, x):
        return np.asarray(x, np.float32).astype(self.dtype).astype(np.float32)

    def weight(self, name):
        return self.store(self.weights[name].float().numpy())

    def rows(self, name, ids):
        return self.keep(name, self.store(self.weights[f"{name}.weight"][ids].float().numpy()))

    def keep(self, path, x):
        x = self.dump[path] = self.store(x * 1.01 if ("scale", path) in self.slips else x)
        return x

    def product(self, path, x, stored_transposed=True):
        w = self.weight(f"{path}.weight")
        y = x @ (w.T if stored_transposed != (("transpose", path) in self.slips) else w)
        return y + self.weight(f"{path}.bias") if f"{path}.bias" in self.weights else y

    def linear(self, path, x, stored_transposed=True):
        return self.keep(path, self.product(path, x, stored_transposed))

    def layer_norm(self, path, x, eps):
        centred = x - x.mean(-1, keepdims=True)
        normal = centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + np.float32(eps))
        return self.keep(path, normal * self.weight(f"{path}.weight") + self.weight(f"{path}.bias"))

    def gelu(self, path, x, exact):
        if exact != (("gelu", path) in self.slips):
            return self.keep(path, x * (1 + erf(x * math.sqrt(0.5))) / 2)
        return self.keep(path, x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2)

    def attend(self, path, q, k, v, causal=True):
        """On (token, head, width). As in FlashAttention, weights are stored before they are normalised."""
        tokens, heads, width = q.shape
        order = np.arange(heads)
        shared = order % k.shape[1] if ("head map", path) in self.slips else order // (heads // k.shape[1])
        scores = q.transpose(1, 0, 2) @ k[:, shared].transpose(1, 2, 0) / np.float32(math.sqrt(width))
        if causal:
            scores = np.where(
                np.tri(tokens, k=int(("mask", path) in self.slips), dtype=bool), scores, -np.inf
            )
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = self.store(weights) @ v[:, shared].transpose(1, 0, 2) / weights.sum(-1, keepdims=True)
        return self.store(mixed.transpose(1, 0, 2).reshape(tokens, -1))


class Llama(Port):
    def norm(self, path, x):
        eps = np.float32(self.config.rms_norm_eps)
        return self.keep(
            path, x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * self.weight(f"{path}.weight")
        )

    def rope(self, path, x):
        tokens, _, width = x.shape
        base = 10000 if ("rope base", path) in self.slips else self.config.rope_parameters["rope_theta"]
        angles = np.arange(tokens)[:, None, None] * base ** (-np.arange(0, width, 2) / width)
        cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
        pairs = np.s_[..., : width // 2], np.s_[..., width // 2 :]
        a, b = (np.s_[..., ::2], np.s_[..., 1::2]) if ("rope style", path) in self.slips else pairs
        turned = np.empty_like(x)
        turned[a], turned[b] = x[a] * cos - x[b] * sin, x[a] * sin + x[b] * cos
        return self.store(turned)

    def attention(self, path, x):
        width = x.shape[-1] // self.config.num_attention_heads
        q, k, v = (self.linear(f"{path}.{n}_proj", x).reshape(len(x), -1, width) for n in "qkv")
        mixed = self.attend(path, self.rope(path, q), self.rope(path, k), v)
        return self.keep(path, self.linear(f"{path}.o_proj", mixed))

    def mlp(self, path, x):
        gate, up = self.linear(f"{path}.gate_proj", x), self.linear(f"{path}.up_proj", x)
        with np.errstate(over="ignore"):
            hidden = self.store(gate / (1 + np.exp(-gate)) * up)
        return self.keep(path, self.product(f"{path}.down_proj", hidden))

    def __call__(self, ids):
        x = self.rows("model.embed_tokens", ids)
        for number in range(self.config.num_hidden_layers):
            at = f"model.layers.{number}"
            x = self.store(x + self.attention(f"{at}.self_attn", self.norm(f"{at}.input_layernorm", x)))
            x = self.keep(at, x + self.mlp(f"{at}.mlp", self.norm(f"{at}.post_attention_layernorm", x)))
        self.linear("lm_head", self.norm("model.norm", x))
        return self.dump


class Gpt2(Port):
    def __call__(self, ids):
        eps, heads = self.config.layer_norm_epsilon, self.config.n_head
        x = self.store(self.rows("transformer.wte", ids) + self.rows("transformer.wpe", range(len(ids))))
        for number in range(self.config.n_layer):
            at = f"transformer.h.{number}"
            fused = self.linear(f"{at}.attn.c_attn", self.layer_norm(f"{at}.ln_1", x, eps), False)
            q, k, v = fused.reshape(len(ids), 3, heads, -1).transpose(1, 0, 2, 3)
            mixed = self.linear(f"{at}.attn.c_proj", self.attend(f"{at}.attn", q, k, v), False)
            x = self.store(x + self.keep(f"{at}.attn", mixed))
            wide = self.linear(f"{at}.mlp.c_fc", self.layer_norm(f"{at}.ln_2", x, eps), False)
            narrow = self.product(f"{at}.mlp.c_proj", self.gelu(f"{at}.mlp.act", wide, exact=False), False)
            x = self.keep(at, x + self.keep(f"{at}.mlp", narrow))
        self.linear("lm_head", self.layer_norm("transformer.ln_f", x, eps))
        return self.dump


class Bert(Port):
    def add_and_norm(self, path, hidden, x):
        """The sum is not stored, and takes the product before it is rounded."""
        product = self.product(f"{path}.dense", hidden)
        self.keep(f"{path}.dense", product)
        return self.layer_norm(f"{path}.LayerNorm", product + x, self.config.layer_norm_eps)

    def __call__(self, ids):
        tables = {"word": ids, "position": range(len(ids)), "token_type": [0] * len(ids)}
        x = sum(self.rows(f"embeddings.{name}_embeddings", rows) for name, rows in tables.items())
        x = self.layer_norm("embeddings.LayerNorm", x, self.config.layer_norm_eps)
        for number in range(self.config.num_hidden_layers):
            at, heads = f"encoder.layer.{number}", self.config.num_attention_heads
            parts = (self.linear(f"{at}.attention.self.{name}", x) for name in ("query", "key", "value"))
            mixed = self.attend(at, *(part.reshape(len(ids), heads, -1) for part in parts), causal=False)
            x = self.add_and_norm(f"{at}.attention.output", self.keep(f"{at}.attention.self", mixed), x)
            wide = self.linear(f"{at}.intermediate.dense", x)
            x = self.add_and_norm(f"{at}.output", self.gelu(f"{at}.intermediate", wide, exact=True), x)
        return self.dump
