"""What a run's numbers can depend on, besides its code and data.

This also runs in other interpreters, so it imports only the standard library, and asks only the frameworks
that are loaded already.
"""

import functools
import os
import platform
import sys
from collections.abc import Iterable, Mapping

FRAMEWORKS = ("numpy", "jax", "triton")
LIBRARIES = ("scipy", "transformers", "torchvision", "torchaudio", "torchao", "vllm")
# Only these are stored, because other variables may hold secrets.
_VARIABLES = """
    ATEN_CPU_CAPABILITY OMP_NUM_THREADS MKL_NUM_THREADS MKL_CBWR MKL_ENABLE_INSTRUCTIONS OPENBLAS_CORETYPE
    ONEDNN_MAX_CPU_ISA DNNL_MAX_CPU_ISA ONEDNN_DEFAULT_FPMATH_MODE NVIDIA_TF32_OVERRIDE
    TORCH_ALLOW_TF32_CUBLAS_OVERRIDE CUBLAS_WORKSPACE_CONFIG"""
# By whether the op runs on a GPU and is a convolution. Each is "tf32", "bf16", "ieee", or "none" by default.
_PRECISIONS = {
    (True, False): "cuda.matmul.fp32_precision",
    (True, True): "cudnn.conv.fp32_precision",
    (False, False): "mkldnn.matmul.fp32_precision",
    (False, True): "mkldnn.conv.fp32_precision",
}
_FLAGS = """
    mkldnn.enabled cuda.matmul.allow_fp16_reduced_precision_reduction
    cuda.matmul.allow_bf16_reduced_precision_reduction cuda.matmul.allow_fp16_accumulation cudnn.benchmark
    cudnn.deterministic"""


def precision_flag(device_type: str, convolution: bool) -> str:
    """The flag in `torch.backends` that lets such a product cut its float32 operands."""
    return _PRECISIONS[device_type == "cuda", convolution]


def settings() -> dict[str, str]:
    """What a program can change as it runs."""
    smallest = sys.float_info.min
    # PyTorch has no getter, but the mode holds for all of the thread's arithmetic.
    found: dict[str, object] = {"flush_denormal": smallest / 2 == 0}
    if torch := sys.modules.get("torch"):
        found["threads"] = torch.get_num_threads()
        found["deterministic_algorithms"] = torch.are_deterministic_algorithms_enabled()
        found["default_dtype"] = torch.get_default_dtype()
        for flag in (*_PRECISIONS.values(), *_FLAGS.split()):
            try:
                found[flag] = functools.reduce(getattr, flag.split("."), torch.backends)
            except (AttributeError, RuntimeError):
                found[flag] = "unknown"
    return {name: str(value) for name, value in found.items()}


def installation(packages: Iterable[str]) -> dict[str, str]:
    """What stays the same while a program runs. It gives the versions of those `packages` that are loaded."""
    found: dict[str, object] = {
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
    }
    if torch := sys.modules.get("torch"):
        found["torch"] = torch.__version__
        found["cpu_capability"] = torch.backends.cpu.get_cpu_capability()
        found["mkl"] = torch.backends.mkl.is_available()
        if torch.cuda.is_initialized():
            found |= {"cuda": torch.version.cuda or torch.version.hip, "gpu": torch.cuda.get_device_name()}
            found["cudnn"] = torch.backends.cudnn.version()
    found |= {
        name: getattr(sys.modules[name], "__version__", "") for name in packages if sys.modules.get(name)
    }
    found |= {name: os.environ[name] for name in _VARIABLES.split() if name in os.environ}
    return {name: str(value) for name, value in found.items()}


def changes(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [
        f"{key} {value} is now {now[key]}" for key, value in before.items() if now.get(key, value) != value
    ]
