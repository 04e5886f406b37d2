import json

from ulprit._cli import main, scenes


def test_the_demo_comes_out_as_described(capsys):
    assert main(["demo", "--json"]) == 0
    checks = json.loads(capsys.readouterr().out)["checks"]
    assert [check["report"]["verdict"] for check in checks] == ["bug", "rounding", "bug", "rounding"]
    assert checks[0]["report"]["causes"][0] == checks[2]["report"]["causes"][0] == "narrow-accumulator"


def test_the_demo_fails_if_a_check_comes_out_otherwise(capsys, monkeypatch):
    monkeypatch.setattr(scenes, "_in_lanes", lambda dtype, x: scenes._row_sums(x))
    assert main(["demo"]) == 1
    assert "Not as described: A float16 sum in eight float16 lanes." in capsys.readouterr().out
