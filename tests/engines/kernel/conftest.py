import pytest
from paths import ROOT


@pytest.fixture(autouse=True)
def disable_optimization_and_expose_scripts(monkeypatch):
    monkeypatch.setenv("CXXFLAGS", "-O0")
    monkeypatch.syspath_prepend(ROOT / "scripts")
