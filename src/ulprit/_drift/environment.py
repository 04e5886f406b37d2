"""What a run's numbers can depend on, besides its code and data."""

import functools
import os
import platform
import sys

import torch

# Only these are stored, because other variables may hold secrets.
_VARIABLES = """
    ATEN_CPU_CAPABILITY OMP_NUM_THREADS MKL_NUM_THREADS MKL_CBWR MKL_ENABLE_INSTRUCTIONS OPENBLAS_CORETYPE
    ONEDNN_MAX_CPU_ISA DNNL_MAX_CPU_ISA ONEDNN_DEFAULT_FPMATH_MODE NVIDIA_TF32_OVERRIDE
    TORCH_ALLOW_TF32_CUBLAS_OVERRIDE CUBLAS_WORKSPACE_CONFIG"""
_PACKAGES = ("numpy", "scipy", "triton", "transformers", "torchvision", "torchaudio", "torchao", "vllm")
# The three `fp32_precision` flags are "tf32", "bf16", "ieee", or "none" for the default.
_FLAGS = """
    cuda.matmul.fp32_precision cudnn.conv.fp32_precision mkldnn.matmul.fp32_precision mkldnn.enabled
    cuda.matmul.allow_fp16_reduced_precision_reduction cuda.matmul.allow_bf16_reduced_precision_reduction
    cuda.matmul.allow_fp16_accumulation cudnn.benchmark cudnn.deterministic"""


def settings() -> dict[str, str]:
    """What a script can change as it runs."""
    smallest = sys.float_info.min
    found: dict[str, object] = {
        "threads": torch.get_num_threads(),
        # PyTorch has no getter, but the mode holds for all of the thread's arithmetic.
        "flush_denormal": smallest / 2 == 0,
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        "default_dtype": torch.get_default_dtype(),
    }
    for flag in _FLAGS.split():
        try:
            found[flag] = functools.reduce(getattr, flag.split("."), torch.backends)
        except (AttributeError, RuntimeError):
            found[flag] = "unknown"
    return {name: str(value) for name, value in found.items()}


def fixed() -> dict[str, str]:
    found = {
        "python": platform.python_version(),
        "torch": torch.__version__,
        "platform": f"{platform.system()} {platform.machine()}",
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "mkl": torch.backends.mkl.is_available(),
    }
    if torch.cuda.is_initialized():
        found |= {"cuda": torch.version.cuda or torch.version.hip, "gpu": torch.cuda.get_device_name()}
        found["cudnn"] = torch.backends.cudnn.version()
    found |= {
        name: getattr(sys.modules[name], "__version__", "") for name in _PACKAGES if sys.modules.get(name)
    }
    found |= {name: os.environ[name] for name in _VARIABLES.split() if name in os.environ}
    return {name: str(value) for name, value in found.items()}
