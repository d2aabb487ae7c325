import sys

import pytest

import fusionfe.compat


@pytest.fixture
def no_names(monkeypatch):
    """Another test may have imported the real nvFuser."""
    for name in [name for name in sys.modules if name.startswith("nvfuser")]:
        monkeypatch.delitem(sys.modules, name)


@pytest.fixture
def names(no_names):
    with fusionfe.compat.install():
        yield


@pytest.fixture
def direct(names):
    return sys.modules["nvfuser_direct"]


@pytest.fixture
def nvfuser(names):
    sys.modules["nvfuser"].FusionCache.reset()
    return sys.modules["nvfuser"]
