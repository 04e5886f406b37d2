import json

import pytest

# Loaded now: pytester unloads what a run imports, and PyTorch's modules cannot be imported twice.
import torch._dynamo  # noqa: F401

import ulprit._html
import ulprit._plugin.judge
import ulprit._stress  # noqa: F401


@pytest.fixture
def run(pytester):
    """Runs a module of ops, and gives pytest's result with the JSON report as `.suite`."""

    def run(source, *args, fresh=False):
        pytester.makepyfile(test_ops=source)
        runner = pytester.runpytest_subprocess if fresh else pytester.runpytest
        result = runner("--ulprit-report=report.json", "-rsf", *args)
        result.suite = json.loads((pytester.path / "report.json").read_text())
        result.matrix = [(case["provider"], case["dtype"], case["verdict"]) for case in result.suite["cases"]]
        result.text = result.stdout.str()
        return result

    return run
