import contextlib
import json
import os
import subprocess
import sys

import pytest

from ulprit._errors import UsageError
from ulprit._runtime import scripts

SURROUNDINGS = """
import json, pickle, sys
import neighbour_of_the_script
class Kept: pass
assert type(pickle.loads(pickle.dumps(Kept()))) is Kept
print(json.dumps([__name__, __file__, __spec__, __package__, sys.argv, sys.path[0]]))
"""


def run(tmp_path, source, args=(), around=None):
    (tmp_path / "script.py").write_text(source)
    return scripts.run(tmp_path / "script.py", args, around or contextlib.nullcontext())


def test_the_script_sees_what_python_gives_it(tmp_path, capsys):
    (tmp_path / "neighbour_of_the_script.py").write_text("")
    assert run(tmp_path, SURROUNDINGS, ["--json", "x"]) == scripts.ScriptOutcome(0)
    direct = subprocess.check_output([sys.executable, tmp_path / "script.py", "--json", "x"])
    assert json.loads(capsys.readouterr().out) == json.loads(direct)


@pytest.mark.parametrize(("code", "status"), [("", 0), ("0", 0), ("7", 7), ("'no'", 1)])
def test_exit_status(tmp_path, code, status):
    assert run(tmp_path, f"import sys; sys.exit({code})") == scripts.ScriptOutcome(status)


def test_an_exception_comes_back_and_the_context_ends_normally(tmp_path):
    events = []

    @contextlib.contextmanager
    def around():
        events.append("in")
        yield
        events.append("out")

    outcome = run(tmp_path, "\n1 / 0", around=around())
    assert (outcome.status, type(outcome.error), events) == (1, ZeroDivisionError, ["in", "out"])
    assert outcome.error.__traceback__.tb_lineno == 2


def test_what_the_script_changed_is_put_back(tmp_path):
    before = sys.argv[:], sys.path[:], os.getcwd(), sys.modules["__main__"], sys.stdout
    run(tmp_path, "import os, sys; os.chdir(sys.path[0]); sys.path.append('x'); sys.stdout = None")
    assert (sys.argv, sys.path, os.getcwd(), sys.modules["__main__"], sys.stdout) == before


def test_bad_scripts(tmp_path):
    with pytest.raises(UsageError, match="Cannot read the script"):
        scripts.run(tmp_path / "absent.py", [], contextlib.nullcontext())
    with pytest.raises(UsageError, match="not a Python script"):
        run(tmp_path, "def (")
