"""Text as people paste it gives the values that were printed, or a message."""

import io
import json
import random
import time

import numpy as np
import pytest
from diff_support import SAMPLES

from ulprit import UsageError
from ulprit._readers import Hints, text

M = np.array([[1.5, -0.25, 1234.5], [3.125e-5, 2.0, -7.75]])
ROWS = [["1.5", "-0.25", "1234.5"], ["3.125e-05", "2.0", "-7.75"]]
NESTED = "[[1.5, -0.25, 1234.5],\n [3.125e-05, 2.0, -7.75]]"


def read(content, **hints):
    return text.read(content.encode() if isinstance(content, str) else content, Hints(**hints)).tensors


def values(content, **hints):
    (tensor,) = read(content, **hints)
    return tensor.load().values()


def table(separator, point=".", cell="{}", line="{}"):
    rows = (separator.join(cell.format(c.replace(".", point)) for c in row) for row in ROWS)
    return "".join(line.format(row, i) + "\n" for i, row in enumerate(rows))


def prefixed(prefix, body=f"x = tensor({NESTED})"):
    return "".join(f"{prefix.format(i)}{line}\n" for i, line in enumerate(body.splitlines()))


FORMS = {
    "csv": table(","),
    "spaces": table("   ", line="  {}"),
    "tabs": table("\t"),
    "semicolons": table(";"),
    "comma and space": table(", ", line="{},"),
    "decimal commas": table(";", ","),
    "decimal commas, spaces": table(" ", ","),
    "decimal commas, tabs": table("\t", ","),
    "decimal commas, quoted": table(",", ",", '"{}"'),
    "decimal commas, brackets": "[[1,5; -0,25; 1234,5]\n [3,125e-05; 2,0; -7,75]]",
    "decimal commas, list": "[[1,5, -0,25, 1234,5], [3,125e-05, 2,0, -7,75]]",
    "thousands": table(",", cell='"{}"').replace("1234", "1,234"),
    "thousands, points": table(";", ",").replace("1234", "1.234"),
    "thousands, spaces": table(";", ",").replace("1234", "1\u202f234"),
    "header": "a,b,c\n" + table(","),
    "comment": "# made by run 3, seed 1.5\n" + table(" "),
    "titles": "sep=;\nOutput of layer 3;;\n;;\n" + table(";"),
    "empty column": table(",", line="{},"),
    "text column": "name,a,b,c,remark\n" + table(",", line="row{1},{0},fine"),
    "mostly text": "name,day,a,b,c,host,remark\n" + table(",", line="row{1},2025-01-0{1},{0},gpu,fine"),
    "text column, empty row": "name,a,b,c,remark\n" + table(",", line="row{1},{0},fine\n,,,,"),
    "column of shares": table(",", line="{0},8{1}.5%"),
    "row labels": table(" ", line="row {1}: {0}"),
    "pandas csv": ",0,1,2\n" + table(",", line="{1},{0}"),
    "pandas csv, no index": "0,1,2\n" + table(","),
    "pandas print": "   0  1  2\n" + table("  ", line="{1}  {0}"),
    "double spaced": table(",", line="{}\n"),
    "markdown table": "| a | b | c |\n|---|--:|---|\n" + table(" | ", line="| {} |"),
    "markdown fence": f"See [1] and the [docs](x), v2.9.1:\n\n```python\n{NESTED}\n```\nThanks!",
    "markdown quote": prefixed("> "),
    "inline code": "I get `[[1.5, -0.25, 1234.5], [3.125e-05, 2.0, -7.75]]` for x[0] of shape [2, 3].",
    "after a size": f"torch.Size([2, 3]) {NESTED}",
    "repl": f">>> print(x[0])\n{NESTED}\n>>>",
    "pytest": prefixed("E       "),
    "pytest, abridged": "E   assert False\nE    +  where False = f(tensor([[1.5, 2...25]]))\n"
    + prefixed("E    "),
    "vllm": prefixed("\x1b[1;36m(Worker_TP0 pid=7)\x1b[0;0m INFO 01-02 03:04:0{} [a.py:8] "),
    "logging": prefixed("2025-01-02 03:04:05,12{} - app.model - DEBUG - ", table(" ")),
    "glog": prefixed("I0102 03:04:05.12345{} 140 main.cc:12] ", table(" ")),
    "actions": prefixed("2025-01-02T03:04:05.123456{}Z ", table(" ")),
    "torchrun": prefixed("[rank0]: ", table(" ")),
    "unknown prefix": prefixed("gpu-node-3 job[12{}] | "),
    "pytest, abridged argument": "x = tensor([[1.5, 2.5],\n  [-0.1...0.3, 0.1]])\n" + prefixed("E    "),
    "c": "float out[2][3] = {{1.5f, -0.25f, 1234.5f}, {3.125e-05f, 2.0f, -7.75f}};",
    "tuples": str(tuple(map(tuple, M.tolist()))),
    "rust pretty": json.dumps(M.tolist(), indent=4).replace("5\n", "5,\n"),
    "rust ndarray": f"{NESTED}, shape=[2, 3], strides=[3, 1], layout=Cc (0x5), const ndim=2",
    "tch": f"{NESTED}\nTensor[[2, 3], Float]",
    "libtorch": "0.5 *\n 3.0 -0.5 2469.0\n 6.25e-05 4.0 -15.5\n[ CPUFloatType{2,3} ]",
    "numpy scalars": repr([list(row) for row in M]),
    "hexadecimal": "\n".join(" ".join(x.hex() for x in row) for row in M.tolist()),
    "indexed": "".join(f"out[{i}][{j}] = {c}\n" for i, row in enumerate(ROWS) for j, c in enumerate(row)),
    "indexed by column": "".join(
        f"[{i}, {j}]: {ROWS[i][j].replace('.', ',')}\n" for j in range(3) for i in (0, 1)
    ),
    "json": json.dumps({"run": {"out": M.tolist(), "device": "cpu"}}),
    "json, described": json.dumps({"shape": [2, 3], "dtype": "f32", "data": M.ravel().tolist()}),
    "json, strings": json.dumps(ROWS),
    "c, in lines": "static const float out[2][3] = {  // 2 x 3\n  {1.5f, -0.25f, 1234.5F}, /* row 0 */\n"
    "  {3.125e-05f, 2.f, -7.75f},\n};\n",
    "gtest": "  Actual: { { 1.5, -0.25, 1234.5 }, { 3.125e-05, 2, -7.75 } }, whose element #1 doesn't match",
    "tput colours": prefixed("\x1b[1m\x1b[31m", table(" ", line="{}\x1b(B\x1b[m")),
    "colours spelled out": prefixed("^[[32m", table(" ", line="{}\\x1b[0m")),
    "colours without escape": prefixed("[1;31m", table(" ", line="{}[0m")),
    "hyperlink": f"\x1b]8;;file:///a.py\x1b\\x\x1b]8;;\x07 = {NESTED}",
    "compose": prefixed("web-1  | ", table(" ")),
    "compose, named": prefixed("trainer  | 2025-01-02T03:04:05.1234Z ", table(",")),
    "compose, one space": prefixed("web | ", table(" ")),
    "kubectl": prefixed("[pod/train-7d9c/main] ", table(" ")),
    "containerd": prefixed("2025-01-02T03:04:05.12345678{}Z stdout F ", table(" ")),
    "mpirun": prefixed("[1,0]<stdout>:", table(" ")),
    "mpirun, stamped": prefixed("Thu Jan  2 03:04:0{} 2025[1,0]<stdout>:"),
    "mpich": prefixed("[0] "),
    "srun": prefixed("0: "),
    "logcat": prefixed("01-02 03:04:05.12{}  1234  1250 I native  : ", table(" ")),
    "logcat, brief": prefixed("I/native  ( 1234): ", table(" ")),
    "syslog": prefixed("Jan  2 03:04:0{} node7 python3[4242]: ", table(" ")),
    "pytest, where": "E    +  where False = allclose(tensor(" + NESTED.replace("\n", "\\n") + "), 1)",
    "pytest, approx": "E   assert y == approx(" + NESTED.replace("2.0", "2.0 \u00b1 2.0e-06") + ")",
    "numpy scalars in rows": table(" ", cell="np.float64({})"),
    "numpy scalars in tuples": repr(tuple(map(tuple, M))),
    "label that ends in size": f"step_size = {NESTED}",
    "json, fenced": "I get\n```json\n"
    + json.dumps({"shape": [2, 3], "data": M.tolist()}, indent=1)
    + "\n```",
    "json, prefixed": prefixed("web-1  | ", json.dumps({"shape": [2, 3], "data": M.tolist()}, indent=1)),
    "typography": table("\u00a0").replace("-", "\u2212").replace("2", "\uff12"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_values(form):
    assert np.array_equal(values(FORMS[form]), M)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r", "\r\r\n"])
def test_encodings_and_line_ends(encoding, line_end):
    mark = "\ufeff" * encoding.endswith("be")
    for body in (NESTED, table(",")):
        assert np.array_equal(values(f"{mark}Résultat\n{body}".replace("\n", line_end).encode(encoding)), M)


def _printers():
    import jax.numpy as jnp
    import torch

    def saved(x, **options):
        np.savetxt(file := io.StringIO(), x.reshape(-1, *x.shape[-1:]), **options)
        return file.getvalue()

    return {
        "torch": lambda x: repr(torch.tensor(x, requires_grad=True) * 1),
        "numpy repr": repr,
        "numpy str": str,
        "jax": lambda x: repr(jnp.asarray(x)),
        "list": lambda x: str(x.tolist()),
        "%g": lambda x: saved(x, fmt="%g"),
        "%.3e": lambda x: saved(x, fmt="%.3e", delimiter=","),
        "%9.4f": lambda x: saved(x, fmt="%9.4f"),
    }


@pytest.mark.parametrize(
    "printer", ["torch", "numpy repr", "numpy str", "jax", "list", "%g", "%.3e", "%9.4f"]
)
def test_each_interval_holds_the_value_that_was_printed(printer):
    show, rng = _printers()[printer], np.random.default_rng(0)
    for shape in [(7,), (40,), (3, 25), (2, 3, 4), (2000,), (50, 60), (2, 40, 40)]:
        for scale in (1, 1e-6, 1e5):
            x = (rng.standard_normal(shape) * scale).astype(np.float32)
            x.flat[1], x.flat[2] = np.nan, -np.inf
            (tensor,) = read(show(x))
            shown = x[np.ix_(*tensor.printed.positions)] if tensor.printed.bracketed else x
            shown, got = shown.reshape(tensor.shape), tensor.load().values()
            # The shortest digits that identify a float32 are within half its gap.
            room = tensor.printed.slack * (1 + 1e-9) + np.spacing(np.abs(shown)) / 2
            finite = np.isfinite(shown)
            assert (np.abs(got[finite] - shown[finite]) <= room[finite]).all()
            assert np.array_equal(got[~finite], shown[~finite], equal_nan=True)
            assert tensor.printed.whole == (shown.size == x.size)


@pytest.mark.parametrize(
    ("printed", "slack"),
    [
        ("[9.8995, -6.44, 1e-7]", [5e-5, 5e-3, 5e-8]),
        ("tensor([1.2500, 0.0000])", [5e-5, 5e-5]),
        ("tensor([1.2500e+03, 0.0000e+00])", [0.05, 0]),
        ("tensor([1., 20.])", [0, 0]),
        ("0.699219 -5.75 0", [5e-7, 5e-6, 5e-7]),
    ],
)
def test_a_number_stands_for_the_interval_of_its_digits(printed, slack):
    assert read(printed)[0].printed.slack == pytest.approx(slack, rel=1e-9, abs=0)


@pytest.mark.parametrize(
    ("printed", "dtype", "expected"),
    [
        ("tensor(0.5000, grad_fn=<MeanBackward0>)", "float32", 0.5),
        ("array([0.5])", "float64", [0.5]),
        ("tensor([ True, False])", None, [1, 0]),
        ("tensor([3, 200], dtype=torch.uint8)", "uint8", [3, 200]),
        ("array([1. +2.j , 0.5-1.5j], dtype=complex64)", "complex64", [[1, 2], [0.5, -1.5]]),
        ("[0.5, 1.0]\nTensor[[2], bf16]", "bfloat16", [0.5, 1]),
        ("Tensor[0.5, 1.0; f16, cuda:0]", "float16", [0.5, 1]),
        ("[0] 0.5\n[1] 1.5", None, [0.5, 1.5]),
        ("std::vector<float> v{0.5, 1.5};", None, [0.5, 1.5]),
        ("[1,2,3]", None, [1, 2, 3]),
        ("0.5 1.5 2.5\n3.5", None, [0.5, 1.5, 2.5, 3.5]),
    ],
)
def test_dtypes_and_odd_shapes(printed, dtype, expected):
    assert read(printed)[0].dtype == dtype
    assert values(printed).tolist() == expected


@pytest.mark.parametrize(
    ("log", "names"),
    [
        ("## Query\n[1.0, 2.0]\n**Key:**\n```\n[3.0, 4.0]\n```", ["Query", "Key"]),
        ("q=tensor([1., 2.]), k: tensor([3., 4.])", ["q", "k"]),
        ("a[0] = 1.5 b[0] = 2.5\na[1] = 1.5 b[1] = 2.5", ["a", "b"]),
        ("out: 1.5 2.5\nref: 1.5 2.5", ["out", "ref"]),
        ('{"x": [1.5], "y": {"z": [[1.0], [2.0, 3.0]]}}', ["x", "y.z.0", "y.z.1"]),
        ('{"step": 1, "loss": 0.5}\n{"step": 2, "loss": 0.25}', ["step", "loss"]),
        ('[{"loss": 0.5}, {"loss": 0.25, "norm": 2.5}]', ["loss", "norm"]),
        ("step 1 loss 0.5\nstep 2 loss 0.25", ["step", "loss"]),
    ],
)
def test_names(log, names):
    assert [tensor.name for tensor in read(log)] == names


def test_interleaved_ranks_are_taken_apart():
    log = "[rank1]: [[5.0, 6.0],\n[rank0]: [[1.0, 2.0],\n[rank0]:  [3.0, 4.0]]\n[rank1]:  [7.0, 8.0]]"
    assert [t.load().values().ravel().tolist() for t in read(log)] == [[1, 2, 3, 4], [5, 6, 7, 8]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("All tests passed on PyTorch 2.9 [1].", "no numbers"),
        ('{"device": "cpu"}', "no numbers"),
        ("tensor([[1.0, 2.0],\n [3.0,", "cut"),
        ('{"a": [1.0, 2.', "cut"),
        ('{"a": [1.0, 2.0', "cut"),
        ("[" * 100_000, "nested deeper"),
        ('{"a":' * 100_000, "nested deeper"),
        ("[[1.0, 2.0], [3.0]]", "rows differ"),
        ("[[1.0, 2.0], 3.0]", "mixes numbers and lists"),
        ("[1.0, 2.0, 3.O]", "'3.O' is not a number"),
        ("1.0,2.0,3.0\n4.0,5.0", "cut or ragged"),
        ("#DIV/0!,2.0,3.0\n4.0,5.0,6.0", "line 1, '#DIV/0!'"),
        ("1.0,2.0,3.0\n(4.0),5.0,(6.0)", r"line 2, '\(4.0\)'"),
        ("1.0,2.0,3.0\n4.0,,6.0", "line 2, a cell is empty"),
        ("1.0 2.0 3.0\n4.0 n/a 6.0", "line 2, 'n/a'"),
        ("[0] = 1.0\n[1] = oops", "line 2, 'oops'"),
        ("array([1.0, 2.0], shape=(3,))", "stated shape"),
        ('{"shape": [3], "data": [1.0]}', "claims shape"),
        ("[1e999, 2.0]", "beyond the range"),
        ("1,5\n2,25", "--decimal"),
        ("1,234;2,500", "--decimal"),
        ("[9,8995,-0,05]", "--decimal"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_text_is_refused_with_its_cause(content, cause):
    with pytest.raises(UsageError, match=cause):
        read(content)


def test_the_user_settles_a_doubtful_comma():
    assert values("1,5\n2,25", decimal="comma").tolist() == [1.5, 2.25]
    assert values("1,5\n2,25", decimal="point").tolist() == [[1, 5], [2, 25]]
    assert values("1,234;2,500", decimal="comma").tolist() == [1.234, 2.5]
    assert values("1,234;2,500", decimal="point").tolist() == [1234, 2500]


@pytest.mark.parametrize(
    "unit",
    [" ", "1", "a", "[1] ", "[a ", "[0]", "1,", "a=", "(", "E  ", "> ", "1.", "-", '"', "[\n]", "x: ", "\n"],
)
def test_repetition_takes_linear_time(unit):
    def cost(count):
        start = time.process_time()
        try:
            read(f"x{unit * count}!\n{unit * count}!")
        except UsageError as error:
            assert str(error)
        return time.process_time() - start

    # Ten times the text would take a hundred times as long if any step were quadratic.
    assert cost(20_000) < 40 * max(cost(2_000), 0.005)


def test_cutting_a_print_never_gives_a_whole_tensor_of_other_values():
    whole = (SAMPLES / "matrix-worker-log.txt").read_text()
    expected, refused = values(whole), 0
    for end in random.Random(0).sample(range(whole.index("3.2188") + 1, len(whole)), 120):
        try:
            assert np.array_equal(values(whole[:end]), expected)
        except UsageError:
            refused += 1
    assert refused > 100
