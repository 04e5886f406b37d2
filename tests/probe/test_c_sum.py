import ctypes
import os
import platform
import subprocess
from pathlib import Path

import numpy as np
import pytest

import ulprit
from ulprit import _native


def build(folder, lane):
    library = folder / "sum.so"
    # Without F16C every float16 conversion is a library call.
    flags = ["-mf16c"] if platform.machine() == "x86_64" and len(_native.available()) > 1 else []
    source = Path(__file__).with_name("lane_sum.c")
    command = [os.environ.get("CC", "cc"), "-O2", "-shared", "-fPIC", "-pthread", f"-DLANE={lane}", *flags]
    subprocess.run([*command, source, "-o", library], check=True)
    function = ctypes.CDLL(str(library)).sum_rows
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_void_p]
    function.restype = None

    def reduce(x):
        sums = np.empty(len(x))
        function(x.ctypes.data, *x.shape, sums.ctypes.data)
        return sums

    return reduce


@pytest.mark.parametrize(
    ("lane", "accumulator", "bits"), [("_Float16", "float16", 11), ("float", "float32", 24)]
)
def test_probe_tells_apart_two_sums_that_a_test_of_ones_cannot(tmp_path, lane, accumulator, bits):
    reduce = build(tmp_path, lane)
    assert reduce(np.ones((1, 32768), np.float16)) == 32768

    found = ulprit.probe(reduce, np.float16)

    assert (found.accumulator, found.precision, found.at_least) == (accumulator, bits, False)
    assert (found.lanes, found.blocks, found.rounding) == (8, 4, "nearest-even")
    assert found.flushes_subnormals is False
    by_length = {m.length: (m.at_least, m.lanes, m.blocks) for m in found.measurements}
    assert by_length[7] == (True, None, None)  # all tail, and so all in double
    assert by_length[1027] == (False, 8, 1)
    assert "n = 65,536: " + f"{bits} bits, 8 lanes, 4 blocks of 16,384" in str(found)
