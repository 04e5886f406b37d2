"""PyTorch's switches for the whole process are changed for a recording, and come back."""

import json
import subprocess
import sys
import threading

import pytest
import torch

from ulprit._aten import settings

SCRIPT = """
import json, torch
from ulprit._aten import settings

backends, matmul = torch.backends, torch.backends.cuda.matmul

def state():
    owners = matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv
    found = [owner.fp32_precision for owner in owners]
    found += [matmul.allow_fp16_reduced_precision_reduction, matmul.allow_fp16_accumulation]
    for older in (torch.get_float32_matmul_precision, lambda: backends.cudnn.allow_tf32):
        try:
            found.append(older())
        except RuntimeError:
            found.append("raises")
    return found

rows = []
for setting in (
    "pass",
    "backends.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'none'; matmul.fp32_precision = 'tf32'",
    "torch.set_float32_matmul_precision('medium'); matmul.allow_fp16_accumulation = True",
    "torch.set_float32_matmul_precision('highest'); matmul.allow_tf32 = True",
    "backends.cudnn.conv.fp32_precision = 'ieee'",
):
    exec(setting)
    before = state()
    with settings.full_precision(True, True):
        inside = state()
    rows.append([before, inside, state()])
print(json.dumps(rows))
"""


@pytest.mark.slow
def test_each_way_to_allow_tf32_is_undone_and_put_back():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, check=True)
    for before, inside, after in json.loads(done.stdout):
        assert set(inside[:4]) <= {"ieee", "none"} and inside[4:6] == [False, False]
        assert after == before
        assert inside.count("raises") <= before.count("raises")


def test_threads_that_overlap_put_back_what_the_first_found():
    matmul, entered, left = torch.backends.cuda.matmul, threading.Event(), threading.Event()
    seen = []

    def second():
        with settings.full_precision(True, False):
            entered.set()
            left.wait()
            seen.append(matmul.allow_bf16_reduced_precision_reduction)

    thread = threading.Thread(target=second)
    with settings.full_precision(True, False):
        thread.start()
        entered.wait()
    left.set()
    thread.join()
    assert seen == [False] and matmul.allow_bf16_reduced_precision_reduction
