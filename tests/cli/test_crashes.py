"""`ulprit check` in a process of its own, which the code under test ends."""

import json
import subprocess
import sys

import pytest

from ulprit._cli.supervision import Journal
from ulprit._runtime import processes

SOURCE = """
import ctypes, os, torch

def reference(x):
    return x * 3

def inputs(dtype):
    return (torch.randn(4, 8).to(dtype),)

def segfault(x):
    return ctypes.string_at(0) if x.dtype == torch.bfloat16 else x * 3

def quiet_exit(x):
    os._exit(0)
"""


@pytest.fixture
def check(tmp_path):
    def check(kernel, *options, source=SOURCE):
        (tmp_path / "k.py").write_text(source)
        words = f"-m ulprit check k.py:{kernel} --reference k.py:reference --inputs k.py:inputs".split()
        return subprocess.run(
            [sys.executable, *words, *options], cwd=tmp_path, capture_output=True, text=True
        )

    return check


@pytest.mark.slow
def test_a_crash_is_a_bug_and_earlier_reports_are_kept(check, tmp_path):
    done = check("segfault", "--json", "--html=page.html")
    result = json.loads(done.stdout)
    assert (done.returncode, result["verdict"], result["dtype"]) == (1, "bug", "bfloat16")
    assert result["reports"]["float16"]["verdict"] == "rounding"
    assert "signal 11" in result["summary"] and "signal 11" in (tmp_path / "page.html").read_text("utf-8")
    assert "bfloat16 4 x 8" in result["notes"][0] and "k.py:11, in segfault" in result["notes"][1]


@pytest.mark.slow
def test_status_0_from_the_kernel_is_no_pass(check):
    done = check("quiet_exit", "--stress")
    assert done.returncode == 1 and "exited with status 0" in done.stdout


@pytest.mark.slow
def test_an_exit_while_the_file_loads_is_misuse(check):
    done = check("kernel", source="import os\nos._exit(0)")
    assert (done.returncode, done.stdout) == (2, "") and "Before the kernel was called" in done.stderr


@pytest.mark.parametrize(
    ("in_kernel", "status", "verdict"),
    [(True, -6, "bug"), (True, 3, "bug"), (True, -9, "inconclusive"), (False, -11, "inconclusive")],
)
def test_only_what_the_kernel_does_is_its_bug(in_kernel, status, verdict):
    journal = Journal(dtype="float16", arguments="float16 4", in_kernel=in_kernel)
    journal.note_end(processes.ending(status), processes.ended_itself(status))
    assert journal.reports["float16"].verdict == verdict
