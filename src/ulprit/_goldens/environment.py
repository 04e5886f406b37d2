"""What can change a run's bits without a change to its code. Only frameworks that are loaded are asked."""

import platform
import sys
from collections.abc import Mapping

import numpy as np


def describe() -> dict[str, str]:
    """Nothing here varies from run to run on one machine, so that stored files keep their bytes."""
    found = {"python": platform.python_version(), "machine": platform.machine(), "system": platform.system()}
    for name in ("numpy", "torch", "jax", "triton"):
        if version := getattr(sys.modules.get(name), "__version__", None):
            found[name] = str(version)
    smallest = np.array([1], np.uint32).view(np.float32)
    found["flush_subnormals"] = str(not (smallest * np.float32(1)).view(np.uint32)[0])
    if torch := sys.modules.get("torch"):
        found["cpu_capability"] = torch.backends.cpu.get_cpu_capability()
        found["threads"] = str(torch.get_num_threads())
        found["cuda_matmul_precision"] = torch.backends.cuda.matmul.fp32_precision
        found["cudnn_conv_precision"] = torch.backends.cudnn.conv.fp32_precision
        if torch.cuda.is_initialized():
            found["gpu"] = torch.cuda.get_device_name()
    return found


def changes(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [
        f"{key} {value} is now {now[key]}" for key, value in before.items() if now.get(key, value) != value
    ]
