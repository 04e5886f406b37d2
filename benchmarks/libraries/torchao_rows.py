"""torchao's Triton quantisers against the PyTorch ones in its wheel, and its tensor subclasses."""

import functools

import torch
import torch.nn.functional as F
from torchao.prototype.blockwise_fp8_training import kernels as blockwise
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.quantization import Float8Tensor, Int8Tensor, IntxUnpackedToInt8Tensor, PerRow
from torchao.quantization.quantize_.workflows import QuantizeTensorToInt8Kwargs

from libraries.rows import Row, normal

X, WEIGHT = (16, 256), (128, 256)
forward = functools.partial(Row, gradients=False)


def nvfp4(x):
    return NVFP4Tensor.to_nvfp4(x.float(), per_tensor_scale=per_tensor_amax_to_scale(x.abs().amax()))


def mx(element):
    return lambda x: MXTensor.to_mx(x.float(), element)


def int8(x, **options):
    return Int8Tensor.from_hp(x, PerRow(), **options)


def int4(x):
    return IntxUnpackedToInt8Tensor.from_hp(x, [1, 32], torch.int4)


def quantised_weight(quantise):
    return lambda dtype: (torch.randn(X).to(dtype), quantise(torch.randn(WEIGHT).to(dtype)))


def dequantised_linear(x, weight):
    return F.linear(x, weight.dequantize().to(x.dtype))


def gemm_inputs(dtype):
    a, a_scale = blockwise.torch_blockwise_scale_act_quant_lhs(torch.randn(64, 512).to(dtype))
    b, b_scale = blockwise.torch_blockwise_scale_weight_quant(torch.randn(256, 512).to(dtype))
    return a, b.t(), a_scale, b_scale.t(), 128, dtype


def dequantised_gemm(a, b, a_scale, b_scale, block, dtype):
    b_scale = b_scale.repeat_interleave(block, 0).repeat_interleave(block, 1)
    return ((a.float() * a_scale.repeat_interleave(block, 1)) @ (b.float() * b_scale)).to(dtype)


def against_itself(name, function, inputs):
    """Plain PyTorch code, whose run in its real dtypes must be within its own budget."""
    return forward(name, function, function, inputs)


ROWS = [
    forward(
        "blockwise fp8 activations",
        blockwise.triton_fp8_blockwise_act_quant_lhs,
        blockwise.torch_blockwise_scale_act_quant_lhs,
        normal(X),
    ),
    forward(
        "blockwise fp8 activations, by column",
        blockwise.triton_fp8_blockwise_act_quant_rhs,
        blockwise.torch_blockwise_scale_act_quant_rhs,
        normal((256, 128)),
    ),
    forward(
        "blockwise fp8 weights",
        blockwise.triton_fp8_blockwise_weight_quant_rhs,
        blockwise.torch_blockwise_scale_weight_quant,
        normal(WEIGHT),
    ),
    forward("blockwise fp8 GEMM", blockwise.triton_fp8_gemm_1x128_128x128, dequantised_gemm, gemm_inputs),
    against_itself("to NVFP4", nvfp4, normal(X)),
    against_itself("to MXFP8", mx(torch.float8_e4m3fn), normal(X)),
    against_itself("to MXFP4", mx(torch.float4_e2m1fn_x2), normal(X)),
    against_itself("to fp8 by row", Float8Tensor.from_hp, normal(X)),
    against_itself("to int8 by row", int8, normal(X)),
    against_itself("to int4 by group", int4, normal(X)),
    against_itself("through NVFP4 and back", lambda x: nvfp4(x).dequantize(x.dtype), normal(X)),
    forward("linear, int8 weight", F.linear, dequantised_linear, quantised_weight(int8)),
    forward("linear, int4 weight", F.linear, dequantised_linear, quantised_weight(int4)),
    forward(
        "linear, int8 weight and activations",
        F.linear,
        lambda x, weight: dequantised_linear(int8(x).dequantize(), weight),
        quantised_weight(functools.partial(int8, act_quant_kwargs=QuantizeTensorToInt8Kwargs(PerRow()))),
    ),
    forward(
        "linear, NVFP4 weight", F.linear, dequantised_linear, quantised_weight(lambda w: nvfp4(w).to(w.dtype))
    ),
]
