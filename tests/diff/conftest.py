import pytest
from diff_support import Differ

from ulprit._readers import safetensors_files


@pytest.fixture
def diff(tmp_path, capsys):
    return Differ(tmp_path, capsys)


@pytest.fixture
def saved(tmp_path):
    def save(**arrays):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.safetensors"
        safetensors_files.write(path, arrays, kind="test", metadata={})
        return path

    return save
