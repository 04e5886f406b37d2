"""The binary readers against the libraries that write the files, and ulprit's own writer."""

import hashlib
import io
import json
import os
import pickle
import subprocess
import sys
import threading
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from diff_support import Differ

from ulprit import UsageError, _readers, formats
from ulprit._readers import Hints, safetensors_files
from ulprit._values import arrays as _arrays

X = np.linspace(-3, 3, 24, dtype=np.float32).reshape(2, 3, 4)
TORCH_DTYPES = (
    "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz "
    "float8_e8m0fnu int8 int16 int32 int64 uint8 bool"
)


@pytest.fixture
def diff(tmp_path, capsys):
    return Differ(tmp_path, capsys)


def read(path, **hints):
    return {t.name: t.load().values() for t in _readers.read(path, Hints(**hints)).tensors}


def assert_holds(path, expected, **hints):
    found = read(path, **hints)
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name], np.asarray(values, np.float64), strict=True)


def safetensors_bytes(header, body=b""):
    text = json.dumps(header).encode() if isinstance(header, dict) else header
    return len(text).to_bytes(8, "little") + text + body


@pytest.mark.parametrize("save", [safetensors.torch.save_file, torch.save])
def test_every_torch_dtype(tmp_path, save):
    tensors = {name: torch.tensor(X).abs().to(getattr(torch, name)) for name in TORCH_DTYPES.split()}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.empty(0, 3)}
    fp4 = torch.tensor([[0x21, 0xF7]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    save({**tensors, "fp4": fp4, "complex": torch.tensor([1 + 2j])}, tmp_path / "no-suffix")
    expected = {name: tensor.double().numpy() for name, tensor in tensors.items()}
    assert_holds(tmp_path / "no-suffix", {**expected, "fp4": [[0.5, 1, 6, -6]], "complex": [[1, 2]]})


@pytest.mark.parametrize("array", [X, X.T, X.astype(">f8"), X.astype("i2"), X > 0, X[0, 0, 0], X[:0]])
def test_numpy_files(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    np.savez(tmp_path / "b.npz", x=array, label=np.array("run 3"))
    np.savez_compressed(tmp_path / "c.npz", x=array)
    assert_holds(tmp_path / "a.npy", {"": array})
    assert_holds(tmp_path / "b.npz", {"x": array})
    assert_holds(tmp_path / "c.npz", {"x": array})


def test_npy_loses_the_name_of_bfloat16(diff):
    path = diff.file(X.astype(ml_dtypes.bfloat16))
    assert "--dtype bfloat16" in diff.refusal(path)
    assert diff.verdict(path, X, "--dtype", "bfloat16") == "rounding"
    assert_holds(diff.file(e5m2 := X.astype(ml_dtypes.float8_e5m2)), {"": e5m2})


@pytest.mark.parametrize("zipped", [True, False])
def test_a_checkpoint(tmp_path, zipped):
    x = torch.tensor(X)
    state = {"model": {"w": torch.nn.Parameter(x), "view": x[1].T}, "list": [x[0].to_sparse()]}
    torch.save({**state, "step": 3, "name": "a"}, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    assert_holds(tmp_path / "a.pt", {"model.w": X, "model.view": X[1].T, "list.0": X[0], "step": 3})


def test_a_pt_file_that_was_zipped_again(tmp_path):
    torch.save(torch.tensor(X), saved := io.BytesIO())
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(tmp_path / "a.pt", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert_holds(tmp_path / "a.pt", {"": X})


def test_a_pickles_code_never_runs(diff, tmp_path, monkeypatch):
    marker = tmp_path / "ran"

    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    for zipped in (True, False):
        torch.save({"x": MakesFolder()}, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
        assert "only weights" in diff.refusal(tmp_path / "a.pt")
    assert "plain pickle" in diff.refusal(diff.file(pickle.dumps(MakesFolder()), ".pt"))
    assert "pickled" in diff.refusal(np.array([MakesFolder()]))
    assert "pickled" in diff.refusal({"x": np.array([MakesFolder()])})
    assert not marker.exists()
    pickle.loads(pickle.dumps(MakesFolder()))
    assert marker.exists()


def test_raw_values(diff):
    path = diff.file(X.astype(ml_dtypes.bfloat16).tobytes(), ".bin")
    assert diff.verdict(path, X, "--dtype", "bf16", "--shape", "2x3x4") == "rounding"
    assert diff.verdict(path, X, "--dtype", "float16", "--shape=-1,3,4") == "bug"
    wide = diff.file(X.tobytes(), ".dat")
    assert diff.verdict(path, wide, "--dtype", "bf16", "--dtype", "f32", "--shape=-1") == "rounding"
    assert "--dtype and --shape" in diff.refusal(path)
    assert "take 50 bytes, but the file holds 48" in diff.refusal(path, "--dtype", "bf16", "--shape", "5,5")
    assert "not a known format" in diff.refusal(path, "--dtype", "float17", "--shape", "24")


def test_shards_and_folders(diff, tmp_path):
    tensors = {name: torch.tensor(X) * i for i, name in enumerate("abc")}
    (folder := tmp_path / "model").mkdir()
    homes = {"a": "1.safetensors", "b": "2.safetensors", "c": "1.safetensors"}
    for shard in set(homes.values()):
        safetensors.torch.save_file({k: v for k, v in tensors.items() if homes[k] == shard}, folder / shard)
    assert_holds(folder, tensors := {name: tensor.numpy() for name, tensor in tensors.items()})
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": homes}))
    assert diff.verdict(folder, tensors) == diff.verdict(index, tensors) == "rounding"
    assert diff.verdict(index.rename(folder / "a.json"), tensors) == "rounding"
    for change, cause in [("1.safetensors", "does not hold"), ("3", "no such file"), ("../a", "outside")]:
        index.write_text(json.dumps({"weight_map": {**homes, "b": change}}))
        assert cause in diff.refusal(folder)
    (dumps := tmp_path / "dumps").mkdir()
    for name, array in tensors.items():
        np.save(dumps / name, array)
    assert_holds(dumps, tensors)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts open files as Linux lists them")
def test_a_folder_of_dumps_is_not_held_open(tmp_path):
    for number in range(50):
        np.save(tmp_path / str(number), X)
    before = len(os.listdir("/proc/self/fd"))
    contents = _readers.read(tmp_path, Hints())
    assert len(os.listdir("/proc/self/fd")) <= before and len(contents.tensors) == 50


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=("1.5 2.5",), daemon=True).start()
    assert_holds(pipe, {"": [1.5, 2.5]})


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".pt", ".safetensors"])
def test_every_cut_is_refused(diff, tmp_path, suffix):
    path, tensors = tmp_path / f"whole{suffix}", {"x": torch.tensor(X)}
    saves = {".npy": (np.save, path, X), ".npz": (np.savez, path, X), ".pt": (torch.save, tensors, path)}
    save, *arguments = saves.get(suffix, (safetensors.torch.save_file, tensors, path))
    save(*arguments)
    whole = path.read_bytes()
    for end in [1, 5, 9, *range(20, len(whole), len(whole) // 9), len(whole) - 1]:
        assert "cut" in diff.refusal(diff.file(whole[:end], suffix))
    if suffix in (".npz", ".pt"):
        flipped = whole.replace(X.tobytes(), X.tobytes()[:-1] + b"\0")
        assert "corrupt" in diff.refusal(diff.file(flipped, suffix))


def entry(shape, start, end, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ((1 << 60).to_bytes(8, "little") + b"{}", "header claims"),
        (safetensors_bytes({"x": entry([1 << 40], 0, 1 << 42)}, bytes(4)), "header claims"),
        (safetensors_bytes({"x": entry([1 << 40], 0, 4)}, bytes(4)), "header claims"),
        (safetensors_bytes({"x": entry([0, 1 << 70], 0, 0)}), "header claims"),
        (safetensors_bytes({"x": entry([-1], 0, 4)}, bytes(4)), "not a list of sizes"),
        (safetensors_bytes({"x": entry([1] * 99, 0, 4)}, bytes(4)), "99 axes"),
        (safetensors_bytes({"x": entry([1], 0, 4), "y": entry([1], 0, 4)}, bytes(4)), "overlap"),
        (safetensors_bytes({"x": entry([1], 0, 4)}, bytes(9)), "5 bytes follow"),
        (safetensors_bytes({"x": entry([4], 0, 3, "F6_E2M3")}, bytes(3)), "dtype F6_E2M3"),
        (safetensors_bytes(b'{"x":' * 100_000), "nested too deeply"),
        (safetensors_bytes(b'{"x":1,"x":2}'), "twice"),
        (safetensors_bytes({}), "no tensors"),
        (safetensors_bytes({"__metadata__": {"ulprit": '{"version": 3}'}}), "format version 3, newer"),
        (b"\x93NUMPY\x04\x00" + bytes(99), "format version 4"),
        (b"version https://git-lfs.github.com/spec/v1\nsize 12", "LFS pointer"),
        (b"", "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_headers(diff, content, cause):
    assert cause in diff.refusal(diff.file(content, ".safetensors"))


def test_the_limit_on_inflation(diff, tmp_path):
    np.savez_compressed(path := tmp_path / "a.npz", x=np.zeros(1 << 18))
    assert "past the limit of 1,073,741" in diff.refusal(path, "--inflate-limit", "0.001")
    assert diff.verdict(path, path) == "rounding"
    torch.save(torch.zeros(1).expand(1 << 40), path := tmp_path / "a.pt")
    assert "past the limit of 4,294,967,296" in diff.refusal(path)


def test_containers_that_hold_themselves(diff, tmp_path):
    cycle = [torch.ones(1)]
    cycle.append(cycle)
    torch.save(cycle, tmp_path / "a.pt")
    assert "nested deeper" in diff.refusal(tmp_path / "a.pt")


def test_written_arrays_come_back_bit_for_bit(tmp_path):
    codes = np.arange(6).reshape(2, 3) % 2
    arrays = {
        name: _arrays.Array(codes.astype(f"u{formats.get(name).itemsize}"), formats.get(name))
        for name in formats.names()
    }
    arrays |= {
        "t": torch.tensor(X).mT,
        "big": X.astype(">f4"),
        "c": X.astype(complex),
        "0": 1.5,
        "none": X[:0],
    }
    safetensors_files.write(tmp_path / "a", arrays, kind="golden", metadata={"b": [1], "a": "é"})
    stored = safetensors_files.load(tmp_path / "a", kind="golden")
    assert stored.metadata == {"a": "é", "b": [1]}
    for name, value in arrays.items():
        array = _arrays.as_array(value)
        assert stored.arrays[name].dtype_name == array.dtype_name
        assert stored.arrays[name].bits.tolist() == array.bits.tolist()
    assert torch.equal(safetensors.torch.load_file(tmp_path / "a")["t"], torch.tensor(X).mT)
    (tmp_path / "plain").touch()
    assert (tmp_path / "a").stat().st_mode == (tmp_path / "plain").stat().st_mode
    assert [safetensors_files.kind_of(tmp_path / name) for name in ("a", "")] == ["golden", None]
    with pytest.raises(UsageError, match="a golden, not a recording"):
        safetensors_files.load(tmp_path / "a", kind="recording")


def test_written_bytes_do_not_depend_on_the_process_or_the_order(tmp_path):
    script = (
        "import sys, numpy as np; from ulprit._readers import safetensors_files as f; keys = sys.argv[2];"
        "f.write(sys.argv[1], {k: np.full(3, ord(k)) for k in keys}, kind='a', metadata=dict.fromkeys(keys))"
    )
    for keys in ("abcdef", "fdbeca"):
        subprocess.run([sys.executable, "-c", script, tmp_path / keys, keys], check=True)
    assert len({hashlib.sha256(path.read_bytes()).digest() for path in tmp_path.iterdir()}) == 1
