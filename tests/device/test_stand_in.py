"""Runs this folder's other tests on the stand-in device, which must be loaded before PyTorch."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent


@pytest.mark.slow
@pytest.mark.skipif(
    sys.platform != "linux" or torch.cuda.is_available() or torch.version.cuda or torch.version.hip,
    reason="the stand-in needs a CPU build of PyTorch on Linux",
)
@pytest.mark.parametrize("file", sorted({p.name for p in HERE.glob("test_*.py")} - {Path(__file__).name}))
def test_on_the_stand_in(file):
    path = os.pathsep.join([str(HERE / "stand_in"), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, "-m", "pytest", "-q", "-p", "fakecuda", "-p", "no:cacheprovider", HERE / file]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout[-6000:] + done.stderr[-3000:]
