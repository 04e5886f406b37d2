import os

import pytest

# The examples make CPU tensors, on which Triton kernels run only in its interpreter.
os.environ["TRITON_INTERPRET"] = "1"

# Triton 3.9's interpreter truncates when it stores float32 as bfloat16, and ulprit says so.
TRUNCATING = ("rms_norm", "fused_add_rms_norm", "silu_and_mul", "rotary_embedding", "attention")


def pytest_itemcollected(item):
    if item.name in [f"{op}[triton-bfloat16]" for op in TRUNCATING]:
        item.add_marker(pytest.mark.xfail(reason="Triton's interpreter truncates to bfloat16", strict=True))
