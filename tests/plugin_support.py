"""Modules of ops that the tests of the plugin share."""

OP = """
import torch, ulprit

@ulprit.register_op(dtypes=[torch.float16, torch.bfloat16])
def row_sum(x):
    return x.float().sum(-1).to(x.dtype)

@row_sum.register_input_generator
def inputs(dtype, rows=8, n=256):
    return (torch.randn(rows, n).to(dtype),)

@row_sum.register_impl("backwards")
def backwards(x):
    return x.flip(-1).float().sum(-1).to(x.dtype)
"""
NO_TAIL = """
@row_sum.register_impl("no_tail")
def no_tail(x):
    return row_sum(x[:, : x.shape[1] // 8 * 8])
"""
UNSUPPORTED = """
row_sum.register_impl("gpu", supported=False)(lambda x: 1 / 0)
row_sum.register_impl("half_only", supports_args=lambda x: x.dtype == torch.float16)(row_sum)
"""
