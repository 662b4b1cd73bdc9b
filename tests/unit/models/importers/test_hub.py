import shutil

import huggingface_hub
import pytest
from huggingface_hub.errors import EntryNotFoundError

from jaxrobust import InputError, load_model
from jaxrobust.models.importers import hub
from jaxrobust.models.loading import import_model
from tests.helpers import PYTORCH_FIXTURES
from tests.unit.models.helpers import CIFAR_NORMALISATION, compute_logit_error, write_timm_model


def mock_repository(monkeypatch, name, directory, served_revision=None):
    """Serves the files in `directory` as the Hub's only repository."""

    def download(repository, file_name, revision):
        if (repository, revision) != (name, served_revision):
            raise OSError(f"No repository {repository}.")
        if not (directory / file_name).exists():
            raise EntryNotFoundError(f"No {file_name} in {repository}.")
        return directory / file_name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)


@pytest.mark.parametrize(
    ("source", "repository"), [("timm/small", "timm/small"), ("hf://owner/small", "owner/small")]
)
def test_load_model_downloads_source_with_hub_prefix(source, repository, tmp_path, monkeypatch):
    write_timm_model(tmp_path, pretrained_cfg=CIFAR_NORMALISATION)
    mock_repository(monkeypatch, repository, tmp_path)
    assert compute_logit_error(load_model(source), "resnet20") < 1e-4


def test_load_model_does_not_download_mistyped_path():
    with pytest.raises(InputError, match="no trained model"):
        load_model("runs/mistyped")


def test_import_model_falls_back_to_pytorch_file(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text("{}")
    shutil.copy(PYTORCH_FIXTURES / "zip.pth", tmp_path / "pytorch_model.bin")
    mock_repository(monkeypatch, "owner/name", tmp_path)
    with pytest.raises(InputError, match=r"Its tensors are .*half"):  # It was read.
        import_model("hf://owner/name")


def test_import_model_reports_cause_of_failed_download(tmp_path, monkeypatch):
    mock_repository(monkeypatch, "owner/name", tmp_path)
    with pytest.raises(InputError, match=r"Cannot download owner/other .*No repository"):
        import_model("hf://owner/other")


@pytest.mark.parametrize("source", ["timm/name@v2", "hf://timm/name@v2"])
def test_download_file_requests_revision_after_at_sign(source, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text("{}")
    mock_repository(monkeypatch, "timm/name", tmp_path, "v2")
    assert hub.download_file(source, "config.json") == tmp_path / "config.json"
    assert hub.download_file(source, "absent.json") is None
