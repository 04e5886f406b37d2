"""Whatever `ulprit diff` did not compare, it does not call equal."""

import itertools
import json
import os
import random
import re
import shutil
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
import torch
from readers.test_files import entry, safetensors_bytes
from readers.test_text import FORMS

from ulprit._readers import model

X = "x = tensor([1.5000, 2.5000])\n"
V = np.float32([1.25, -2.5, 3.75, 0.3])


@pytest.fixture
def folders(tmp_path):
    for side in "ab":
        (tmp_path / side / "layer1").mkdir(parents=True)
        np.save(tmp_path / side / "input.npy", V)
    return tmp_path / "a", tmp_path / "b"


# "@" stands for a fraction and "#" for a whole number, each of them a result.
LINES = [
    "loss: @",
    "step # loss @ (@)",
    "token # was chosen with p=@, then #",
    "{'loss': @, 'epoch': #}",
    "gpus [#, #] step # loss=@",
    "y = tensor([[@, @],\n        [@, @]]) sum=@",
    "tensor([@, @], size=(2,), dtype=torch.quint8, scale=@, zero_point=#)",
    "after reshape: [@, @, @] of shape (#, #)",
    "  Actual: { @, @ }, whose element ## doesn't match",
    "float w[] = {@f, // was @\n  @f};",
    "E    +  where False = f(tensor([@, 2...5, @]), atol=@)",
    "E   assert [@, @] == approx([@ ± @, @ ± @])",
    "[INFO loss=@] done",
    "(Worker lr=@ pid=7) ready",
    "name,a,b,share\nrow #,@,@,@%\nrow #,@,@,@%",
    "row #: @ @ @\nrow #: @ @ @",
    "| a | b | note |\n|---|---|---|\n| @ | @ | off by # |\n| @ | @ | off by # |",
    "out[0] = @ (ref @)\nout[1] = @ (ref @)",
    "@ *\n @ @\n @ @\n[ CPUFloatType{2,2} ]",
    "@ *\nnothing follows",
    "accuracy@dB and np.float32(@), max @ min @",
    '```json\n{"out": [@, @], "remark": "loss was @", "mixed": [@, "n/a"]}\n```',
    "[ @] is the norm",
]
PREFIXES = ["", "", "web-1  | ", "[1,0]<stdout>:", "01-02 03:04:05.123  1234  1250 I native  : ", "[rank0]: "]


def filled(template, values):
    values = iter(values)
    return re.sub(r"@|#(?!#)", lambda _: next(values), template)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_no_number_of_a_log_can_change_unnoticed(diff, seed):
    """A fraction of four decimals is allowed 1e-4 for its digits, and 4e-6 of at most 20 for its dtype."""
    rng = random.Random(seed)
    for line in LINES:
        around, prefix = rng.sample(LINES, 2), rng.choice(PREFIXES)
        parts = [around[0], line, around[1], X]
        template = "\nnext\n".join(parts)
        template = "".join(f"{prefix}{text}\n" for text in template.splitlines())
        kinds = [re.findall(r"@|#(?!#)", part) for part in parts]
        values = [
            f"{rng.uniform(1, 3):.4f}" if k == "@" else str(rng.randrange(3, 99))
            for k in itertools.chain(*kinds)
        ]
        first = diff.file(filled(template, values))
        assert diff.verdict(first, first) == "rounding", first.read_text()
        for place in range(len(kinds[0]), len(kinds[0]) + len(kinds[1])):
            old, changed = values[place], list(values)
            news = [f"{float(old) + 0.002:.4f}", "nan", "0"] if "." in old else [str(int(old) + 1)]
            changed[place] = rng.choice([news[0], rng.choice(news)])
            sides = rng.sample([first, filled(template, changed)], 2)
            assert diff.raw(*sides)[0] != 0, f"{old} became {changed[place]} in {line}"


@pytest.mark.parametrize("form", FORMS)
def test_no_value_of_any_form_can_change_unnoticed(diff, form):
    """Each form holds 1234.5 and -7.75, whose tolerances are 0.1 and 0.01 for their digits."""
    text = FORMS[form]
    changes = [(r"34([.,])5", r"36\g<1>5"), (r"7([.,])75", r"7\g<1>95"), ("15.5", "15.9"), ("1.f0", "1.fa")]
    others = {re.sub(*change, text) for change in changes} - {text}
    assert others
    for other in others:
        assert diff.raw(text, other)[0] in (1, 3)


SAVERS = {
    "a.npy": lambda path, x: np.save(path, x),
    "a.npz": lambda path, x: np.savez_compressed(path, other=V, x=x),
    "a.safetensors": lambda path, x: safetensors.numpy.save_file({"other": V, "x": x}, path),
    "a.pt": lambda path, x: torch.save({"other": torch.tensor(V), "x": [torch.tensor(x)]}, path),
    "numpy.pt": lambda path, x: torch.save({"other": torch.tensor(V), "x": x}, path),
    "pytorch_model.bin": lambda path, x: torch.save({"x": torch.tensor(x)}, path),
    "a.json": lambda path, x: path.write_text(json.dumps({"x": x.tolist(), "dtype": str(x.dtype)})),
    "a.csv": lambda path, x: np.savetxt(path, x.reshape(len(x), -1).astype(float), delimiter=","),
    "raw.bin": lambda path, x: x.tofile(path),
    "a.unknown": lambda path, x: x.tofile(path),
}


@pytest.mark.parametrize("name", SAVERS)
def test_no_number_of_a_file_or_folder_can_change_unnoticed(diff, folders, name):
    rng = np.random.default_rng(0)
    for dtype in ("float64", "float32", "float16", "int32", "int8", "bool"):
        x = (
            rng.standard_normal(rng.integers(2, 24, rng.integers(1, 4))) * 10 ** rng.uniform(-1, 1.4)
        ).astype(dtype)
        paths = [folder / rng.choice(["", "layer1"]) / name for folder in folders[:1]]
        paths.append(folders[1] / paths[0].relative_to(folders[0]))
        for path in paths:
            SAVERS[name](path, x)
        assert diff.verdict(*folders) == "rounding"
        # The tolerance is the one that the command reports for this tensor, and at least that of float32.
        tolerance = diff(x, x)["tensors"][0]
        place = rng.integers(x.size)
        if x.dtype.kind == "f":
            x.flat[place] += 10 * (tolerance["atol"] + tolerance["rtol"] * abs(x.flat[place]))
        else:
            x.flat[place] = (
                not x.flat[place] if dtype == "bool" else x.flat[place] ^ (16 if tolerance["atol"] else 1)
            )
        SAVERS[name](paths[1], x)
        assert diff.verdict(*folders) != "rounding", dtype
        assert diff.raw(*paths)[0] != 0, dtype
        for path in paths:
            path.unlink()


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("loss: 0.5234", "loss: nan"),
        ("loss: 0.5234", "loss: None"),
        ("loss: 0.5234", ""),
        ("token: 17", ""),
        ("loss 0.5", "loss 0.6"),
        ("predicted cat 17", "predicted dog 4021"),
        ("bits 0x3f80", "bits 0x3f81"),
        ("sum 9007199254740993", "sum 9007199254740992"),
        ("step 1\nstep 2", "step 1"),
        ("time_embedding: 0.5", "time_embedding: 0.7"),
    ],
)
def test_a_leftover_number_is_a_doubt_with_its_place(diff, a, b):
    for first, second in ((a, b), (b, a)):
        status, out, _ = diff.raw(X + first, X + second)
        assert status == 3 and re.search("line [23]", out), out


def test_many_leftover_numbers_are_counted(diff):
    a, b = (X + "".join(f"loss was {i + shift:.4f}\n" for i in range(200)) for shift in (0.1, 0.4))
    assert "149 more differ" in diff.raw(a, b)[1]


@pytest.mark.parametrize(
    "line",
    [
        "started at 2025-01-0# 03:04:0#.12#",
        "Thu Jan  # 03:04:0# 2025: ready",
        "pid=42# tid 7# local_rank: # on cuda:#, rank # of 8",
        "took 0.5# s, 12#.5 ms a step, 9#.1 tokens/s, 1# MiB",
        "time: 03:04:0#, timestamp=2025-01-0#, version 2.#.1",
        "time: 1.#\nelapsed_ms = 1#",
        " 50%|##| 5/10 [00:0#<00:0#, 4.#0it/s]",
        "torch 2.#.0, <function f at 0x7f3a5c0#e4d0> in model.py:1#",
        "(Worker pid=42#, ip=10.0.0.#) INFO 01-02 03:04:0# [a.py:#] ready",
        "01-02 03:04:05.12#  123#  125# I native  : ready",
        "[   12.34567#] ready",
        "170000000# [info] ready",
        "[424#] ready\n[node1:0424#] ready\npython[424#]: ready",
        "2025-01-02 03:04:05,123 - 424# - INFO - ready",
        "at 03:04:0#\n[3.5, 4.5]\nafter 0.#s k = [5.5, 6.5]",
        "loss: 0.5234#, lr: 1.0000000#e-3",
    ],
)
def test_what_is_no_result_may_differ(diff, line):
    a, b = (X + line.replace("##", "").replace("#", digit) for digit in "12")
    assert diff.verdict(a, b) == "rounding"


def test_stamps_in_records_and_series_are_no_results(diff):
    def records(start, key="timestamp", loss=0.5):
        return "".join(json.dumps({key: start + i, "pid": start, "loss": loss}) + "\n" for i in range(3))

    assert diff.verdict(records(100), records(200)) == "rounding"
    assert diff.verdict(records(100), records(200, loss=0.9)) == "bug"
    assert diff.verdict(records(100, "time"), records(200, "time")) == "inconclusive"
    assert (
        diff.verdict(*(f"step 1 loss=0.50 time={t}\nstep 2 loss=0.25 time={t}" for t in (1.5, 2.5)))
        == "rounding"
    )


@pytest.mark.parametrize("text", ["[1.5, 2.5, ...]", "1.5\n2.5\n...", "[0] = 1.5\n[1] = 2.5\n..."])
def test_a_list_that_trails_off_is_not_whole(diff, text):
    assert diff.verdict(text, text) == "inconclusive"


def test_a_column_without_a_name_is_compared(diff):
    assert diff.verdict(*(f",a,b\n{i},1.5,2.5\n9,3.5,4.5" for i in (5, 7))) != "rounding"


def test_subfolders(diff, folders):
    for folder, value in zip(folders, (V, -V), strict=True):
        np.save(folder / "layer1" / "out.npy", value)
    os.symlink(folders[0], folders[0] / "layer1" / "back")
    assert diff(*folders)["summary"].startswith("layer1/out (float32, 4) differs")
    shutil.rmtree(folders[1] / "layer1")
    assert diff(*folders)["only_in_a"] == ["layer1/out"]


def test_the_other_files_of_a_folder(diff, folders):
    def outcome(name, *contents, flags=()):
        for folder, content in zip(folders, contents, strict=False):
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        status, out, _ = diff.raw(*folders, *flags)
        for folder in folders:
            (folder / name).unlink(missing_ok=True)
        assert status == 0 or name.partition(".")[0] in out
        return status

    raw, nudged = V.tobytes(), np.nextafter(V, 9).tobytes()
    assert (outcome("w.bin", raw, raw), outcome("w.bin", raw, nudged), outcome("w.bin", raw)) == (0, 3, 3)
    assert outcome("w.bin", raw, nudged, flags=["--dtype=f32", "--shape=-1"]) == 0
    assert outcome("config.json", '{"act": "gelu"}', '{"act": "relu"}') == 3
    assert outcome("run.log", "03:04:05 ready", "03:04:09 ready") == 0
    assert outcome("run.log", "step 1 loss=0.52", "step 1 loss=0.92") == 1
    assert outcome(".DS_Store", b"\0") == 0
    for folder in folders:
        os.mkfifo(folder / "pipe.npy")
    assert diff.verdict(*folders) == "inconclusive"


def test_a_page_in_an_input_folder_is_no_input(diff, folders):
    assert [diff.verdict(*folders, "--html", folders[0] / "page.html") for _ in range(2)] == ["rounding"] * 2


def test_folders_of_text(diff, folders):
    for folder in folders:
        (folder / "input.npy").unlink()
    assert "no tensors" in diff.refusal(folders[0])
    for folder in folders:
        (folder / "out.csv").write_text("1.5,2.5")
    assert diff(*folders)["tensors"][0]["compared"] == 2


def with_unreadable_entry(kind, path, value):
    if kind == "fp6":
        header = {"x": entry([4], 0, 16), "odd": entry([4], 16, 19, "F6_E2M3")}
        path.write_bytes(safetensors_bytes(header, V.tobytes() + bytes([value] * 3)))
    elif kind in ("nested", "bits", "pickled records"):
        odd = {
            "nested": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3) * value]),
            "bits": lambda: torch.full((3,), value, dtype=torch.uint8).view(torch.bits8),
            "pickled records": lambda: np.full(2, value, "i4,f4"),
        }[kind]()
        torch.save({"x": torch.tensor(V), "odd": odd}, path)
    else:
        with path.open("wb") as file:
            np.savez(file, x=V, odd=np.full(2, value).astype(kind))
    return path


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("kind", ["fp6", "nested", "bits", "pickled records", "O", "i4,f4", "M8[s]", "V8"])
def test_an_unreadable_entry_spoils_only_itself(diff, tmp_path, kind):
    a, same, other = (with_unreadable_entry(kind, tmp_path / n, v) for n, v in (("a", 1), ("b", 1), ("c", 2)))
    assert diff.verdict(a, same) == "rounding"
    assert (diff.verdict(a, other), "odd" in diff(a, other)["summary"]) == ("inconclusive", True)
    assert (diff(a, {"x": V})["only_in_a"], diff.verdict(a, {"x": -V})) == (["odd"], "bug")


def test_numbers_in_the_strings_of_binary_files(diff, tmp_path):
    for loss in ("0.5", "0.9"):
        safetensors.numpy.save_file({"x": V}, tmp_path / f"{loss}.safetensors", {"loss": loss})
        torch.save({"x": torch.tensor(V), "log": f"loss {loss}"}, tmp_path / f"{loss}.pt")
    for suffix in ("safetensors", "pt"):
        assert diff.verdict(tmp_path / f"0.5.{suffix}", tmp_path / f"0.9.{suffix}") == "inconclusive"
        assert diff.verdict(tmp_path / f"0.5.{suffix}", V) == "rounding"


def test_scattered_indices_take_little_memory(diff):
    text = "".join(f"x[{i}][{i}] = {i}.5\n" for i in range(1500))
    first, second = diff.file(text), diff.file(text.replace("= 77.5", "= 79.5"))
    tracemalloc.start()
    (tensor,) = diff(first, second)["tensors"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (tensor["worst"]["index"], tensor["unseen"]) == ([77, 77], None) and peak < 100 * len(text) + 5e6
    assert diff("[0][0] = 0.5\n[1][1] = 1.5", np.diag([0.5, 1.5]))["tensors"][0]["unseen"] == 2


def test_text_past_a_limit_is_refused(diff, monkeypatch):
    path = diff.file("1.5 2.5\n" * 1000)
    os.truncate(path, model.TEXT_LIMIT + 1)
    assert "past the limit of 134,217,728 bytes" in diff.refusal(path)
    assert "past the limit of 2,000,000 lines" in diff.refusal("1\n" * 2_000_001)
    monkeypatch.setattr(model, "PRINTED_TENSOR_LIMIT", 2)
    for text in ("[1.5, 2.5] " * 3, '{"a": 1.5, "b": 1.5, "c": 1.5}', "a=1.5 b=1.5 c=1.5"):
        assert "past the limit of 2 tensors" in diff.refusal(text)
