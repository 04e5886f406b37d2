import importlib.util
import os

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*.py"]

# Triton 3.9's interpreter truncates when it stores float32 as bfloat16, and ulprit says so.
TRUNCATING = ("rms_norm", "fused_add_rms_norm", "silu_and_mul", "rotary_embedding", "attention")


def pytest_configure(config):
    # On CPU tensors, Triton kernels run only in its interpreter.
    if config.getoption("ulprit_device") in (None, "cpu"):
        os.environ["TRITON_INTERPRET"] = "1"


def pytest_itemcollected(item):
    if os.environ.get("TRITON_INTERPRET") != "1":
        if item.name.startswith("test_the_interprete"):
            item.add_marker(pytest.mark.skip(reason="it is about Triton's interpreter"))
    elif item.name in [f"{op}[triton-bfloat16]" for op in TRUNCATING]:
        item.add_marker(pytest.mark.xfail(reason="Triton's interpreter truncates to bfloat16", strict=True))
