import json
import os
import signal
import subprocess
import sys
import types
import zlib
from pathlib import Path

import pytest
import torch
from drift_support import drift, marked, record, write

from ulprit import _cli
from ulprit._aten import trace
from ulprit._drift import interpreters, runs
from ulprit._drift.expressions import to_tensor
from ulprit._readers import safetensors_files

STORED = Path(__file__).parents[1] / "data" / "drift"


def main(*args):
    with torch.random.fork_rng():
        return _cli.main(list(map(str, args)))


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs AVX2")
@pytest.mark.slow
def test_real_drift_is_rounding_and_a_changed_eps_is_a_bug(tmp_path, capfd):
    script = write(
        tmp_path,
        """
        import os
        print("output of the script")
        y = F.layer_norm(x, (64,), eps=float(os.environ.get("EPS", 1e-5)))  # here
        print(y.softmax(-1).sum(0))""",
    )
    settings = "--env-a", "ATEN_CPU_CAPABILITY=default", "--env-b", "ATEN_CPU_CAPABILITY=avx2"
    assert main("drift", script, *settings, "--json", "--keep", tmp_path, "--", "a") == 0
    out, err = capfd.readouterr()
    result = json.loads(out)
    assert "output of the script" in err
    assert (result["verdict"], result["identical"]) == ("rounding", False)
    assert result["first_difference"]["location"] == marked(tmp_path)
    assert {"native_layer_norm", "_softmax"} <= {op["op"] for op in result["ops"] if op["added"]}
    assert result["environment"]["cpu_capability"] == ["DEFAULT", "AVX2"]

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EPS", "1e-6")
        assert main("record", "-o", tmp_path / "eps.run", script, "a") == 0
    capfd.readouterr()
    assert main("diff", tmp_path / "0.run", tmp_path / "eps.run", "--html", tmp_path / "page.html") == 1
    out = capfd.readouterr().out
    assert out.startswith(f"bug: native_layer_norm at {marked(tmp_path)} has different arguments")
    assert "eps is 1e-05 in A and 1e-06 in B" in out
    assert "eps is 1e-05 in A and 1e-06 in B" in (tmp_path / "page.html").read_text()


@pytest.mark.slow
def test_the_other_interpreter_needs_only_pytorch(tmp_path):
    """Here none of ulprit's dependencies can be imported, nor can ulprit be by its name."""
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nsys.modules.update(dict.fromkeys(['ulprit', 'numpy', 'safetensors', 'rich', 'jinja2']))"
    )
    script = tmp_path / "script.py"
    setup = interpreters.Setup(sys.executable, {"PYTHONPATH": str(tmp_path)})
    script.write_text(
        "import sys, torch\nassert sys.modules['numpy'] is None\n"
        "torch.compile(lambda t: t.sin(), fullgraph=True, backend='eager')(torch.ones(3))"
    )
    run = interpreters.record(setup, str(script), [], 1 << 20, tmp_path / "run")
    assert (run.status, [step.name for step in run.steps]) == (0, ["ones", "sin"])
    assert ["torch.compile" in reason for reason in run.blind_spots] == [True]


@pytest.mark.parametrize(
    ("history", "first", "verdict"),
    [
        ("same same noise noise bug bug bug bug", 4, "bug"),
        ("same bug bug", 1, "bug"),
        ("same same same noise noise", 3, "rounding"),
        ("same same same", None, "rounding"),
    ],
)
def test_bisection(tmp_path, history, first, verdict):
    script = write(
        tmp_path,
        """
        y = x @ w if sys.argv[1] == "same" else x.flip(1) @ w.flip(0)
        print(y + (1e-3 if sys.argv[1] == "bug" else 1e-5))""",
    )
    versions, asked = history.split(), []

    def run(index):
        asked.append(index)
        return runs.load(record(script, versions[index]))

    result = interpreters.search([interpreters.Setup(f"python{i}", {}) for i in range(len(versions))], run)
    assert (result.first_changed, result.verdict) == (first and f"python{first}", verdict)
    assert len(asked) == len(set(asked)) <= 2 + (len(versions) - 2).bit_length()
    assert result.b == f"python{first or len(versions) - 1}"


def test_a_killed_recording_leaves_nothing(tmp_path):
    script = write(tmp_path, "import os, signal; os.kill(os.getpid(), signal.SIGKILL)")
    command = [sys.executable, "-m", "ulprit", "record", "-o", tmp_path / "run", script, "a"]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    assert os.listdir(tmp_path) == ["script.py"]


def test_an_interrupted_recording_leaves_nothing_and_restores_pytorch(tmp_path):
    before = dict(vars(torch.Tensor))
    assert main("record", "-o", tmp_path / "run", write(tmp_path, "raise KeyboardInterrupt"), "a") == 130
    assert os.listdir(tmp_path) == ["script.py"]
    assert dict(vars(torch.Tensor)) == before


def test_an_interpreter_that_dies_or_lacks_pytorch(tmp_path, capfd):
    script = write(tmp_path, "")
    for code, message in (
        ("os.kill(os.getpid(), 9)", "killed by signal 9"),
        ("sys.modules['torch'] = None", "has no PyTorch"),
    ):
        (tmp_path / "sitecustomize.py").write_text(f"import os, sys\n{code}")
        assert main("drift", script, "--env-a", f"PYTHONPATH={tmp_path}") == 2
        assert message in capfd.readouterr().err


def test_recording_changes_no_result(tmp_path, capsys):
    script = write(
        tmp_path,
        """
        torch.manual_seed(0)
        layer = torch.nn.TransformerEncoderLayer(64, 4, 32, batch_first=True)
        layer(x[None]).square().sum().backward()
        with torch.inference_mode():
            print(layer.linear1.weight.grad.tolist(), layer.eval()(x[None]).tolist())""",
    )
    record(script, "a")
    recorded = capsys.readouterr().out
    with torch.random.fork_rng(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["script.py", "a"])
        exec(script.read_text(), {})
    assert recorded == capsys.readouterr().out != ""


def test_lines_in_a_library_and_flags_that_the_script_sets(tmp_path):
    (tmp_path / "drift_library.py").write_text("def layer(x):\n    return x.exp()\n")
    body = """
        from drift_library import layer
        flushed = torch.set_flush_denormal(True)
        layer(x)  # here
        torch.set_flush_denormal(False)
        assert flushed"""
    run = runs.load(record(write(tmp_path, body), "a"))
    step = run.steps[-1]
    assert (step.location, step.code, step.called_from) == (
        "drift_library.py:2",
        "return x.exp()",
        marked(tmp_path),
    )
    assert run.environment["flush_denormal"] == "False, True"
    assert run.environment["torch"] == torch.__version__
    assert run.environment["threads"] == str(torch.get_num_threads())
    assert run.environment["cuda.matmul.fp32_precision"] == torch.backends.cuda.matmul.fp32_precision


def test_every_layout_and_dtype_is_read_back_as_it_was(tmp_path):
    body = """
        z = torch.complex(x, w[:8])
        sys.modules["drift_views"].all = views = [
            x.T, x[1:, ::3], x[2].expand(3, 64), x.unfold(1, 4, 2), x[:0], x[3, 4], z.conj().T, z.conj().imag,
            x.view(2, 4, 8, 8).contiguous(memory_format=torch.channels_last), x.T > 0, x.long()[::2],
            x.bfloat16().T, x.to(torch.float8_e5m2)[:, 1],
        ]
        for view in views: view.tolist()"""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "drift_views", views := types.ModuleType("drift_views"))
        run = runs.load(record(write(tmp_path, body), "a"))
    read = [to_tensor(run, step.inputs[0]) for step in run.steps if step.name == "tolist"]
    assert [(t.dtype, t.tolist()) for t in read] == [(t.dtype, t.tolist()) for t in views.all]


@pytest.mark.parametrize("body", ["for _ in range(40): w = w.sin()", "for i in range(3000): x[0, 0] + i"])
def test_the_file_keeps_to_its_size(tmp_path, capsys, body):
    assert main("record", "-o", tmp_path / "run", "--max-size", "0.1", write(tmp_path, body), "a") == 0
    assert 0.05 * 2**20 < (tmp_path / "run").stat().st_size <= 0.1 * 2**20
    assert "to fit --max-size" in capsys.readouterr().err


def test_a_recording_that_the_limit_ended_proves_nothing(tmp_path):
    result = drift(tmp_path, "for i in range(3000): x[0, 0] + i", limit=1 << 16)
    assert (result.verdict, result.identical) == ("inconclusive", False)
    assert "the size limit ended the recording" in result.summary


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("x.to_sparse() * 2", "sparse, nested or quantized"),
        ("print(torch.compile(lambda t: t.sin(), backend='eager')(x))", "torch.compile ran eagerly"),
        ("assert not B", "in B, the script failed with status 1"),
    ],
)
def test_what_was_not_seen_makes_it_inconclusive(tmp_path, body, reason):
    result = drift(tmp_path, body)
    assert result.verdict == "inconclusive"
    assert reason in result.summary


def test_a_failing_script_is_recorded_and_its_bug_is_found(tmp_path, capsys):
    script = write(tmp_path, "y = x + (1.5 if B else 1.0)  # here\nassert not B, 'the test fails'")
    assert [main("record", "-o", tmp_path / side, script, side) for side in "ab"] == [0, 2]
    assert "AssertionError: the test fails" in capsys.readouterr().err
    assert main("diff", tmp_path / "a", tmp_path / "b") == 1
    assert marked(tmp_path) in capsys.readouterr().out


def test_options_after_the_script_are_the_scripts(tmp_path):
    assert main("record", "-o", tmp_path / "run", write(tmp_path, ""), "-o", "--max-size", "x") == 0
    assert runs.load(tmp_path / "run").args == ["-o", "--max-size", "x"]


def test_misuse(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    record(write(tmp_path, ""), "a")
    source = Path("script.py").read_text()
    Path("plain.py").write_text("print(1)")
    for command, message in {
        "record -o script.py script.py a": "is not a recording, so it is not overwritten",
        "record -o run absent.py": "Cannot read the script",
        "record -o run plain.py": "ran no PyTorch op",
        "drift absent.py": "There is no script",
        "drift script.py --python absent --python absent": "no Python interpreter at absent",
        "drift script.py --python python": "once for each run",
        "drift script.py --html script.py": "would overwrite",
        "diff a.run script.py": "compared only with another",
        "diff a.run absent": "absent",
        "diff a.run a.run --atol 0": "--atol does not apply",
    }.items():
        assert main(*command.split()) == 2
        assert message in capsys.readouterr().err
    assert Path("script.py").read_text() == source
    assert not Path("run").exists()


def rewrite(path, edit):
    stored = safetensors_files.load(path, kind="recording")
    contents = {name: array.bits.tobytes() for name, array in stored.arrays.items()}
    steps = [json.loads(line) for line in zlib.decompress(contents.pop("steps")).splitlines()]
    table = edit(steps, contents)
    runs.save(
        path, stored.metadata, table or zlib.compress("\n".join(map(json.dumps, steps)).encode()), contents
    )


def spoil_tensor(steps, contents):
    digest = steps[-1]["outputs"][0]["digest"]
    contents[digest] = contents[digest][::-1]


DAMAGE = {
    "does not match its digest": spoil_tensor,
    "match its digest": lambda steps, _: steps[-1]["inputs"][0].update(shape=[8, 6400], strides=[6400, 1]),
    "corrupt after 0 ops": lambda steps, _: zlib.compress(b"[" * 100_000),
    "corrupt after 1 ops": lambda steps, _: steps[1]["inputs"][0].update(source=[5, 0]),
    "corrupt after 2 ops": lambda steps, _: steps[2].update(arguments={"self": {"tensor": 7}}),
    "corrupt after 3 ops": lambda steps, _: steps.__delitem__(slice(3, None)),
    "is corrupt after": lambda steps, _: zlib.compress(json.dumps(steps[0]).encode())[:-4],
    "inflates past the limit": lambda steps, _: zlib.compress(b" " * (2 << 20)),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_recordings(tmp_path, capsys, monkeypatch, message):
    monkeypatch.setattr(runs, "INFLATE_LIMIT", 1 << 20)
    a, b = (record(write(tmp_path, "x + (2.0 if B else 1.0)"), side) for side in "ab")
    rewrite(b, DAMAGE[message])
    assert main("diff", a, b) == 2
    assert message in capsys.readouterr().err


def test_cut_and_newer_recordings(tmp_path, capsys):
    whole = (STORED / "torch-2.13.run").read_bytes()
    newer = whole.replace(rb"\"version\":1", rb"\"version\":3")
    for content, message in ((whole[:-1], "cut"), (whole[:100], "cut"), (newer, "Upgrade ulprit")):
        (tmp_path / "run").write_bytes(content)
        assert main("diff", STORED / "torch-2.13.run", tmp_path / "run") == 2
        assert message in capsys.readouterr().err


def test_a_recording_cannot_have_a_file_read():
    with pytest.raises(NotImplementedError):
        trace.replay("aten.from_file.default", {"filename": __file__, "size": 1}, (), [])


def test_stored_recordings_of_format_1(capsys):
    """Made from data/drift/upgrade.py by PyTorch 2.9.1 and 2.13.0. Never record them again."""
    assert main("diff", STORED / "torch-2.9.run", STORED / "torch-2.13.run", "--json") == 1
    result = json.loads(capsys.readouterr().out)
    assert result["environment"]["torch"] == ["2.9.1", "2.13.0+cpu"]
    fields = "op", "location", "verdict", "kind"
    assert [tuple(op[field] for field in fields) for op in result["ops"]] == [
        ("native_layer_norm", "upgrade.py:6", "rounding", "rounding"),
        ("_to_copy", "upgrade.py:8", "bug", "special-values"),
    ]
