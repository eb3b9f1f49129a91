import shutil

import pytest
from runs import PLAIN

import regraft


@pytest.fixture
def photos(shapes, tmp_path):
    """A copy of `shapes` that a test may change."""
    return shutil.copytree(shapes, tmp_path / "photos")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "model"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache."""
    monkeypatch.setenv("REGRAFT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def unbroken(shapes, tmp_path_factory):
    """The model of a `PLAIN` run that nothing disturbed."""
    model = tmp_path_factory.mktemp("unbroken") / "model"
    regraft.train(shapes, model, **PLAIN)
    return model


@pytest.fixture
def earlier(unbroken, out):
    """`out`, holding a finished run."""
    shutil.copytree(unbroken.parent, out.parent, dirs_exist_ok=True)
    return out
