"""Whole messages as people paste them: failed assertions, and llama.cpp's prints."""

import json
import pickle
import zipfile

import numpy as np
import pytest
import torch
from diff_support import X, changed

from ulprit._cli import main


@pytest.fixture
def alone(diff):
    def run(text, *flags):
        status = main(["diff", str(diff.file(text)), "--json", *flags])
        out, error = diff.capsys.readouterr()
        return error if status == 2 else json.loads(out)

    return run


def allclose_message(a, b):
    with pytest.raises(AssertionError) as caught:
        np.testing.assert_allclose(a, b, rtol=1e-9)
    return str(caught.value)


@pytest.mark.parametrize("prefix", ["", "E       "])
@pytest.mark.parametrize("shape", [(), (5,), (2, 3), (2, 2, 2), (40,), (6, 8), (3, 2, 4), (2000,), (60, 50)])
def test_numpy_s_message_holds_both_sides(alone, shape, prefix):
    def result(b):
        lines = allclose_message(x, b).splitlines()
        return alone(
            ">   check(np.array([1.0, 2.0]))\n" * bool(prefix) + "".join(f"{prefix}{t}\n" for t in lines)
        )

    x, first = X.ravel()[: int(np.prod(shape))].reshape(shape), (0,) * len(shape)
    whole = "..." not in allclose_message(x, -x)
    assert result(np.nextafter(x, 9))["verdict"] == ("rounding" if whole else "inconclusive")
    wrong = result(changed(x, first, 7))
    assert (wrong["verdict"], wrong["tensors"][0]["worst"]["index"]) == ("bug", list(first))


def test_mismatches_that_the_print_leaves_out(alone):
    head = "array([1.5, 2.5, 3.5, ..., 4.5, 5.5, 6.5], shape=(2000,), dtype=float32)"
    for value, verdict in (("0.5", "bug"), ("1e-07", "inconclusive")):
        result = alone(
            f"Mismatch at index:\n [77]: 0.0 (ACTUAL), {value} (DESIRED)\n ACTUAL: {head}\n DESIRED: {head}"
        )
        assert (result["verdict"], result["tensors"][0]["worst"]["index"]) == (verdict, [77])


def test_a_stated_difference_that_the_digits_hide(alone):
    text = "Max absolute difference: {}\n x: array([1.234567, 2.345678])\n y: array([1.234567, 2.345678])"
    assert [alone(text.format(gap))["verdict"] for gap in ("4.e-16", "4.e-07")] == [
        "rounding",
        "inconclusive",
    ]


@pytest.mark.parametrize(
    "message",
    [
        "Expected equality of these values:\n  a\n    Which is: { 1.5, 2.50001 }\n"
        "  b\n    Which is: { 1.5, @ }",
        "Expected equality of these values:\n  a\n    Which is: 2.50001\n  b\n    Which is: @",
        "The difference between a and b is 1e-5, which exceeds t, where\na evaluates to 2.50001,\n"
        "b evaluates to @, and\nt evaluates to 1e-9.",
        "Expected: equals { 1.5, 2.50001 }\n  Actual: { 1.5, @ }, which has these unexpected elements: @",
        "E   assert False\n"
        "E    +  where False = allclose(tensor([[1.50000],\\n [2.50001]]), tensor([[1.50000],\\n [@]]))",
        "E   assert [1.5, 2.50001] == [1.5, @]\nE     At index 1 diff: 2.50001 != @",
        "E   assert [1.5, 2.50001] == approx([1.5 ± 1e-09, @ ± 1e-09])\nE     Index | Obtained | Expected\n"
        "E     1     | 2.50001  | @ ± 1e-09",
        "E   assert np.float32(2.50001) == np.float32(@)",
        "E     Obtained: 2.50001\nE     Expected: @ ± 2.5e-06",
        "assertion `left == right` failed\n  left: [1.5, 2.50001]\n right: [1.5, @]",
    ],
    ids=range(10),
)
def test_other_assertions(alone, message):
    assert [alone(message.replace("@", v))["verdict"] for v in ("2.50002", "2.60002")] == ["rounding", "bug"]


def test_what_one_file_leaves_open(alone):
    passing = "E   assert [1.5, 2.50001] == [1.5, 2.50002]\n"
    assert alone(passing + "E   assert f(tensor([1.5, 2...5, 3.5]))")["verdict"] == "inconclusive"
    assert alone(passing + "E   got [7.5, 8.5]")["verdict"] == "inconclusive"
    assert "second file" in alone("[1.5, 2.5]") and "second file" in alone(X)


def ggml_print(name, x):
    """As llama.cpp's eval-callback prints a tensor of two axes."""

    def ends(items):
        return [*items[:3], "...", *items[-3:]] if len(items) > 6 else items

    rows = ends([f"[{', '.join(ends([f'{v:12.4f}' for v in row]))}]" for row in x])
    sizes = f"{{{x.shape[1]}, {x.shape[0]}, 1, 1}}"
    body = "".join(f"       {row},\n" for row in rows)
    head = f"ggml_debug: {name:>24} = (f32)    MUL_MAT(blk.0.w{sizes}, norm-0{sizes}}}) = {sizes}"
    return f"{head}\n     [\n      [\n{body}      ],\n     ]\n     sum = {x.sum():f}\n"


def test_llama_cpp_s_prints(diff):
    def log(x):
        return (
            "llama_model_loader: 30 layers\n"
            + ggml_print("norm-0", X[:2, :4])
            + ggml_print("Qcur-0 (view)", x)
        )

    result = diff(log(X), log(changed(X, (62, 1), 9)))
    assert result["summary"].startswith("Qcur-0 (view) (float32, 1 x 64 x 96) differs at [0, 62, 1]")
    result = diff(log(X), {"norm-0": X[:2, :4], "Qcur-0 (view)": X})
    assert [(t["verdict"], t["unseen"]) for t in result["tensors"]] == [
        ("rounding", 0),
        ("inconclusive", 6108),
    ]
    assert diff(ggml_print("x", X), str(torch.tensor(X)))["tensors"][0]["compared"] == 36


def test_rows_that_were_printed_one_by_one(diff):
    x = X[:3, :4]
    for text in (repr(list(torch.tensor(x))), f"rows = {list(x)}", "\n".join(map(str, x))):
        assert diff.verdict(text, x) == "rounding"
        assert diff(text, changed(x, (2, 1), 9))["tensors"][0]["worst"]["index"] == [2, 1]
        assert diff.verdict(text, X[:4, :4]) == "inconclusive"


def test_an_intact_file_is_not_called_corrupt(diff, tmp_path):
    refusals = {}
    for protocol, zipped in ((4, True), (5, True), (4, False), (1, True)):
        options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": zipped}
        torch.save({"w": torch.ones(3), "flag": True}, tmp_path / "a.pt", **options)
        refusals[f"protocol {protocol}"] = diff.refusal(tmp_path / "a.pt")
    refusals["plain pickle"] = diff.refusal(diff.file(pickle.dumps([1.5]), ".pt"))
    refusals["GGUF"] = diff.refusal(diff.file(b"GGUF\3\0\0\0" + bytes(99), ".safetensors"))
    refusals["header has"] = diff.refusal(np.zeros(1, [(f"field {i}", "f4") for i in range(999)]))
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_LZMA) as archive:
        archive.write(diff.file(X), "x.npy")
    refusals["compression"] = diff.refusal(tmp_path / "a.npz")
    for cause, message in refusals.items():
        assert cause in message and "corrupt" not in message.replace(str(tmp_path), "")
    assert (
        diff.verdict(diff.file("1.25 2.50 3.75 4.25", ".npy"), np.array([1.25, 2.5, 3.75, 4.25]))
        == "rounding"
    )
    assert (
        diff.verdict(diff.file(diff.file(X).read_bytes() * 2, ".npy"), {"arr_0": X, "arr_1": X}) == "rounding"
    )


def test_numpy_s_arrays_in_a_pt_file(diff, tmp_path):
    arrays = {"c": X, "fortran": X.T, "big": X.astype(">f8"), "scalar": X[0, 0], "ids": np.arange(3)}
    torch.save(arrays, tmp_path / "a.pt")
    assert diff(tmp_path / "a.pt", arrays)["summary"] == "the 5 pairs of tensors are equal"
