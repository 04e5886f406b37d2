"""Import this before torch: a CPU build of PyTorch then has a working device "cuda" (see fakecuda.cpp).

It runs PyTorch's real CUDA branches on CPU kernels, so it tests plumbing and not numerics. To use it by hand:

    PYTHONPATH=tests/device/stand_in pytest -p fakecuda tests/device -m "not slow"
"""

import ctypes
import hashlib
import importlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from pathlib import Path


def build():
    """Compiles once for each source and version of PyTorch."""
    source, torch = Path(__file__).with_suffix(".cpp"), Path(importlib.util.find_spec("torch").origin).parent
    key = hashlib.sha256(source.read_bytes() + f"{torch} {importlib.metadata.version('torch')}".encode())
    library = Path(__file__).parents[3] / "build" / f"fakecuda-{key.hexdigest()[:16]}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++20", "-O0", "-shared", "-fPIC", "-w", f"-I{torch / 'include'}"]
        links = [f"-L{torch / 'lib'}", f"-Wl,-rpath,{torch / 'lib'}", "-lc10", "-ltorch_cpu"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", partial, *links], check=True)
        partial.replace(library)
    return library


assert "torch" not in sys.modules, "import fakecuda before torch"
ctypes.CDLL(str(build()), ctypes.RTLD_GLOBAL)
importlib.import_module("fakecuda_kernels")
