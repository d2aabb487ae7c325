import sys

import pytest

import fusionfe.compat


@pytest.fixture
def names(monkeypatch):
    """nvFuser's module names stand for fusionfe, also if another test has imported the real one."""
    for name in [name for name in sys.modules if name.startswith("nvfuser")]:
        monkeypatch.delitem(sys.modules, name)
    with fusionfe.compat.install():
        yield


@pytest.fixture
def direct(names):
    return sys.modules["nvfuser_direct"]


@pytest.fixture
def nvfuser(names):
    sys.modules["nvfuser"].FusionCache.reset()
    return sys.modules["nvfuser"]
