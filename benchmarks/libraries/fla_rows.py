"""FLA's chunked, parallel and fused kernels, against the recurrent and naive references in its wheel."""

import functools

import torch
import torch.nn.functional as F
from fla import ops
from fla.modules.norm import layernorm, layernorm_gated
from fla.modules.rotary import ops as rotary
from fla.ops.attn.naive import naive_parallel_attn
from fla.ops.based.naive import naive_parallel_based
from fla.ops.comba.naive import naive_recurrent_comba
from fla.ops.delta_rule.naive import delta_rule_recurrence
from fla.ops.forgetting_attn.naive import naive_forgetting_attn
from fla.ops.gated_delta_rule.naive import naive_recurrent_gated_delta_rule
from fla.ops.gla.naive import naive_recurrent_gla
from fla.ops.gsa.naive import naive_recurrent_gsa
from fla.ops.hgrn import chunk_hgrn
from fla.ops.hgrn.naive import naive_recurrent_hgrn
from fla.ops.kda.naive import naive_recurrent_kda
from fla.ops.linear_attn.naive import naive_recurrent_linear_attn
from fla.ops.retention.naive import naive_retention
from fla.ops.rwkv6.recurrent_naive import naive_recurrent_rwkv6
from fla.ops.simple_gla.naive import naive_recurrent_simple_gla

from libraries.rows import Row, normal, trained

# One whole chunk of 64 steps, and part of a second.
STEPS, HEADS, WIDTH = 80, 1, 32
VECTORS, SCALARS = (1, STEPS, HEADS, WIDTH), (1, STEPS, HEADS)
KINDS = {
    "normal": lambda: torch.randn(VECTORS),
    "unit": lambda: F.normalize(torch.randn(VECTORS), dim=-1),
    "beta": lambda: torch.randn(SCALARS).sigmoid(),
    "gate": lambda: F.logsigmoid(torch.randn(SCALARS)) / 4,
    "gates": lambda: F.logsigmoid(torch.randn(VECTORS)) / 4,
    "bonus": lambda: torch.randn(HEADS, WIDTH),
}
QKV, UNIT_QKV = "normal normal normal", "unit unit normal"


def sequences(kinds):
    return lambda dtype: tuple(KINDS[kind]().to(dtype) for kind in kinds.split())


def with_state(function, **options):
    return functools.partial(function, output_final_state=True, **options)


def heads_first(function):
    """For the references that take their tensors as batch x heads x steps."""

    def call(*args):
        output, state = function(*(x.transpose(1, 2) if x.ndim > 2 else x for x in args))
        return output.transpose(1, 2), state

    return call


def gated_delta_rule(q, k, v, g, beta):
    return naive_recurrent_gated_delta_rule(q, k, v, beta, g, output_final_state=True)


def hgrn_inputs(dtype):
    return tuple(x[:, :, 0] for x in sequences("normal gates")(dtype))


def rotary_inputs(dtype):
    angles = torch.arange(STEPS)[:, None] * 1e4 ** -(torch.arange(WIDTH // 2) / (WIDTH // 2))
    return *trained(torch.randn(VECTORS).to(dtype)), angles.cos().to(dtype), angles.sin().to(dtype)


def mixer(name, reference, kinds, dtypes=Row.dtypes, **options):
    """Some references give float32 whatever they get."""
    kernel = with_state(getattr(ops, name), **options)
    return Row(name, kernel, reference, sequences(kinds), dtypes=dtypes, options={"check_dtype": False})


X, W = (24, 200), (200,)
ROWS = [
    mixer("chunk_linear_attn", with_state(naive_recurrent_linear_attn), QKV, normalize=False),
    mixer("chunk_simple_gla", naive_recurrent_simple_gla, f"{QKV} gate"),
    mixer("chunk_gla", with_state(naive_recurrent_gla), f"{QKV} gates"),
    mixer("fused_recurrent_gla", with_state(naive_recurrent_gla), f"{QKV} gates"),
    mixer("chunk_delta_rule", heads_first(delta_rule_recurrence), f"{UNIT_QKV} beta", ("float16",)),
    mixer("chunk_gated_delta_rule", gated_delta_rule, f"{UNIT_QKV} gate beta"),
    mixer("chunk_kda", with_state(naive_recurrent_kda), f"{UNIT_QKV} gates beta"),
    mixer(
        "chunk_comba",
        lambda q, k, v, p, g, beta: naive_recurrent_comba(q, k, v, p, beta, g, output_final_state=True),
        f"{UNIT_QKV} unit gate beta",
    ),
    mixer("chunk_rwkv6", heads_first(with_state(naive_recurrent_rwkv6)), f"{QKV} gates bonus"),
    mixer("chunk_gsa", with_state(naive_recurrent_gsa), f"{QKV} normal gates"),
    Row(
        "chunk_retention",
        ops.chunk_retention,
        heads_first(lambda q, k, v: (naive_retention(q, k, v), None)),
        sequences(QKV),
    ),
    Row("chunk_hgrn", chunk_hgrn, naive_recurrent_hgrn, hgrn_inputs),
    Row("parallel_attn", ops.parallel_attn, lambda q, k, v: naive_parallel_attn(q, k, v)[0], sequences(QKV)),
    Row(
        "parallel_forgetting_attn",
        ops.parallel_forgetting_attn,
        naive_forgetting_attn,
        sequences(f"{QKV} gate"),
        options={"check_dtype": False},
    ),
    Row(
        "parallel_based",
        lambda q, k, v: (ops.parallel_based(q, k, v), None),
        heads_first(lambda q, k, v: (naive_parallel_based(q, k, v), None)),
        sequences(QKV),
    ),
    Row("layer_norm", layernorm.layer_norm, layernorm.layer_norm_ref, normal(X, W, W, X)),
    Row("rms_norm", layernorm.rms_norm, layernorm.rms_norm_ref, normal(X, W, W)),
    Row("gated rms_norm", layernorm_gated.rmsnorm_fn, layernorm_gated.rms_norm_ref, normal(X, W, W, X)),
    Row("rotary_embedding", rotary.rotary_embedding, rotary.rotary_embedding_ref, rotary_inputs),
]
