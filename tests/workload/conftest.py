import pytest


@pytest.fixture(autouse=True)
def _pytorch_passes_channels_last_on(monkeypatch):
    monkeypatch.setenv("PYTORCH_MIOPEN_SUGGEST_NHWC", "1")
