import huggingface_hub
import platformdirs
import pytest


@pytest.fixture(autouse=True)
def _block_hub_downloads(monkeypatch):
    """A test that needs the Hub replaces this mock with its own."""
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda *_, **__: pytest.fail("Unexpected download.")
    )


@pytest.fixture(autouse=True)
def _use_empty_import_cache(monkeypatch, tmp_path_factory):
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda _: directory)
