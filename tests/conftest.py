import pytest

from ulprit import _native


@pytest.fixture(params=list(_native.available()))
def native_core(request, monkeypatch):
    """Runs a test once on each build of the native core that this CPU can run."""
    core = _native.available()[request.param]
    monkeypatch.setattr(_native, "core", core)
    return core
