"""A suite over several machines: separate xdist gateways, here on loopback, each with its own copy."""

import contextlib
import json
import shutil
import subprocess
import sys

import pytest

OPS = """
import torch, ulprit

@ulprit.register_op(dtypes=[torch.float16, torch.bfloat16])
def row_sum(x):
    open("ran", "w").close()
    return x.float().sum(-1).to(x.dtype)

row_sum.register_input_generator(lambda dtype, rows=8, n=256: (torch.randn(rows, n).to(dtype),))
row_sum.register_impl("backwards")(lambda x: row_sum(x.flip(-1)))
row_sum.register_impl("no_tail")(lambda x: row_sum(x[:, : x.shape[1] // 8 * 8]))
"""
# execnet's own server, on a port that the system picks.
SERVER = """
from execnet import gateway_base
from execnet.script import socketserver

listener = socketserver.bind_and_listen(("127.0.0.1", 0), gateway_base.get_execmodel("thread"))
print(listener.getsockname()[1], flush=True)
socketserver.execmodel = gateway_base.get_execmodel("main_thread_only")
socketserver.startserver(listener)
"""


@contextlib.contextmanager
def machine(folder):
    command = [sys.executable, "-c", SERVER]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield f"--tx=socket=127.0.0.1:{int(server.stdout.readline())}//chdir={folder}"
        finally:
            server.kill()


@pytest.mark.slow
def test_separate_gateways_give_the_report_of_one_machine(pytester, tmp_path):
    source = pytester.makepyfile(test_ops=OPS)
    options = "--ulprit-seed=3", "--ulprit-device=cpu"
    folders = [tmp_path / "first", tmp_path / "second"]
    with contextlib.ExitStack() as stack:
        gateways = []
        for folder in folders:
            folder.mkdir()
            shutil.copy(source, folder)
            gateways.append(stack.enter_context(machine(folder)))
        spread = pytester.runpytest_subprocess(
            *options, "--dist=load", *gateways, "--ulprit-report=spread.json", timeout=300
        )
    spread.assert_outcomes(passed=4, failed=2)
    assert [(folder / "ran").exists() for folder in (*folders, pytester.path)] == [True, True, False]
    pytester.runpytest_subprocess(*options, "--ulprit-report=serial.json")
    reports = [json.loads((pytester.path / f"{name}.json").read_text()) for name in ("spread", "serial")]
    assert reports[0] == reports[1]


@pytest.mark.slow
def test_a_device_that_is_not_there_is_named(pytester):
    pytester.makepyfile(test_ops=OPS)
    result = pytester.runpytest_subprocess("--ulprit-device=cdua", "-x")
    result.stdout.fnmatch_lines(["*--ulprit-device=cdua cannot be used here*"])
    assert result.ret == 1
