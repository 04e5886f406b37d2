"""Checks that overlap in several threads."""

import random
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ulprit


def process_state():
    return {
        "warnings": list(warnings.filters),
        "generators": (random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist()),
        "precision": (torch.get_float32_matmul_precision(), torch.backends.mkldnn.matmul.fp32_precision),
        "convolutions": (torch.backends.mkldnn.enabled, torch.backends.cudnn.conv.fp32_precision),
        "sums": torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction,
        "attention": (torch.backends.cuda.flash_sdp_enabled(), torch.backends.mha.get_fastpath_enabled()),
        "functions": (np.empty, torch.compile, torch.Tensor.item, torch.Tensor.numpy),
    }


def layer(x, w):
    return F.silu(x.float() @ w.float()).to(x.dtype)


def drawing(x, w):
    random.random(), np.random.random(), torch.rand(1)
    return layer(x.flip(1), w.flip(0))


def unwritten(x, w):
    return torch.cat([layer(x[:-1], w), x.new_empty(1, 16)])


def inputs(dtype, n=64):
    return torch.randn(8, n).to(dtype), torch.randn(n, 16).to(dtype)


@pytest.mark.slow
def test_they_give_the_reports_of_one_thread_and_leave_the_process_as_it_was():
    args = inputs(torch.float16)
    jobs = [
        lambda: ulprit.check(drawing, layer, args),
        lambda: ulprit.check(drawing, layer, args, gradients=True),
        lambda: ulprit.check(unwritten, layer, args, raise_exception=False),
        lambda: ulprit.check(lambda x, w: layer(x, w) * 1.1, layer, args, raise_exception=False),
        lambda: ulprit.stress(layer, layer, inputs, dtype=torch.float16, trials=4),
    ]
    alone = [str(job()) for job in jobs]
    before, interval = process_state(), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(jobs)) as pool:
            together = list(pool.map(lambda job: str(job()), jobs * 4))
    finally:
        sys.setswitchinterval(interval)
    assert together == alone * 4
    assert process_state() == before
