"""`ulprit judge`: a file is read or refused, and a slip in writing it is never a bug of the kernel."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

import ulprit
from ulprit._cli.dispatch import main

X = torch.randn(6, 10, generator=torch.Generator().manual_seed(0))
EXAMPLE = Path(__file__).parents[2] / "examples" / "native" / "run.sh"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(reference, *args):
    ulprit.budget(reference, args).save("budget")
    return reference(*[x.clone() for x in args])


def judge(*arguments):
    return main(["judge", "budget", *arguments])


def logged(text):
    Path("out.txt").write_text(text)
    return "out.txt"


def printed(form, values):
    return logged("".join(form.format(value, i=i) for i, value in enumerate(values.flatten().tolist())))


def written(name, write):
    write(name)
    return name


FORMS = {
    "raw": lambda y: written("out.bin", y.tofile),
    "raw without a suffix": lambda y: written("out", y.tofile),
    "npy": lambda y: written("out.npy", lambda name: np.save(name, y)),
    "flat npy in float32": lambda y: written("out.npy", lambda name: np.save(name, y.astype("f4").ravel())),
    "npy of bits": lambda y: written("out.npy", lambda name: np.save(name, y.view("u2"))),
    "npy in column order": lambda y: written("out.npy", lambda name: np.save(name, np.asfortranarray(y))),
    "safetensors": lambda y: written("out.st", lambda name: safetensors.numpy.save_file({"y": y}, name)),
    "csv": lambda y: written("out.csv", lambda name: np.savetxt(name, y, "%.9g", ",")),
    "a value on each line": lambda y: printed("{:g}\n", y),
    "one line": lambda y: printed("{:e} ", y),
    "indexed": lambda y: printed("out[{i}] = {:.9g}\n", y),
    "a log": lambda y: logged(f"shape: [6, 10]\ny: {y.tolist()}\n3.2 ms\n"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_tells_rounding_from_a_bug(form):
    y = saved(torch.tanh, X.half()).numpy()
    assert judge(FORMS[form](y)) == 0
    y[4, 7] *= 1.02
    report = ulprit.load_budget("budget").judge(FORMS[form](y))
    assert (report.verdict, report.outputs[0].worst.index) == ("bug", (4, 7))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.int8, torch.int64, torch.bool])
def test_other_dtypes(dtype):
    y = saved(lambda x: (x.relu() * 30).to(dtype), X)
    y.view(torch.uint8).numpy().tofile("out.bin")
    assert judge("out.bin") == judge(printed("{:.9g}\n", y.float())) == 0
    assert judge(printed("{:.9g}\n", y.float().flip(0))) == 1


def test_raw_values_that_look_like_text():
    saved(lambda x: x + 1, torch.arange(48, 56, dtype=torch.uint8)).numpy().tofile("out")
    assert (Path("out").read_text(), judge("out")) == ("12345678", 0)


def test_a_stated_dtype():
    saved(torch.tanh, X.half())
    X.half().float().tanh().numpy().tofile("out.bin")
    assert (judge("out.bin"), judge("out.bin", "--dtype", "float32")) == (2, 0)


@pytest.mark.parametrize("form", ["{:f}\n", "{:.3g}\n", "{:.0f}\n"])
def test_too_few_digits_are_inconclusive_unless_they_show_the_bug(form, capsys):
    y = saved(torch.exp, X)
    assert judge(printed(form, y)) == 3
    assert "too few digits" in capsys.readouterr().out
    assert judge(printed(form, y * 2)) == 1


SLIPS = {
    "cut": lambda y: written("out.bin", y.ravel()[:-1].tofile),
    "empty": lambda y: written("out.bin", y[:0].tofile),
    "transposed": lambda y: written("out.npy", lambda name: np.save(name, y.T)),
    "elided": lambda y: logged(np.array2string(y, threshold=9)),
    "printed bits": lambda y: printed("{}\n", y.view("u2")),
    "printed twice": lambda y: logged(f"y: {y.tolist()}\n" * 2),
    "words": lambda y: logged("Segmentation fault\n"),
    "the budget": lambda y: "budget",
    "a folder": lambda y: ".",
    "absent": lambda y: "absent.bin",
    "text for a path": lambda y: str(y.tolist()),
}


@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip_is_refused(slip, capsys):
    given = SLIPS[slip](saved(torch.tanh, X.half()).numpy())
    assert judge(given) == 2
    assert "Traceback" not in capsys.readouterr().err
    with pytest.raises(ulprit.UsageError):
        ulprit.budget(torch.tanh, (X.half(),)).judge(given)


def test_several_outputs_and_an_argument_that_is_changed(capsys):
    def reference(x):
        return {"top": x.mul_(3).amax(-1), "none": None, "at": x.argmax(-1).int()}

    y = saved(reference, X)
    tensors = {"top": y["top"].numpy(), "at": y["at"].numpy(), "argument 0": (X * 3).numpy()}
    names = [written(f"{name}.bin", array.tofile) for name, array in tensors.items()]
    safetensors.numpy.save_file(tensors, "all.safetensors")
    assert judge(*names) == judge("all.safetensors") == 0
    assert judge(*names[:2]) == judge(*names, names[0]) == 2
    X.numpy().tofile(names[2])
    capsys.readouterr()
    assert judge(*names, "--json") == 1
    verdicts = [output["verdict"] for output in json.loads(capsys.readouterr().out)["outputs"]]
    assert verdicts == ["rounding", "rounding", "bug"]


def test_misuse():
    name = FORMS["raw"](saved(torch.tanh, X.half()).numpy())
    for arguments in ([], [name, "--write-inputs", "in"], [name, "--html", name], [name, "--dtype", "f17"]):
        assert judge(*arguments) == 2
    assert judge(name) == 0


@pytest.mark.slow
def test_the_c_example_goes_all_the_way_round():
    probe = [os.environ.get("CC", "cc"), "-fsyntax-only", "-xc", "-"]
    if not shutil.which(probe[0]) or subprocess.run(probe, input=b"_Float16 x;").returncode:
        pytest.skip("needs a C compiler that has _Float16")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    said = subprocess.check_output(["sh", EXAMPLE], env=os.environ | {"PATH": path}, text=True)
    headlines = [line.partition(":")[0] for line in said.splitlines() if line[:1].islower()]
    assert headlines == ["bug", "exit status 1", "rounding"]
