import numpy as np
import pytest

from jaxrobust import InputError
from jaxrobust.models import Architecture, loading
from jaxrobust.models.importers.base import Importer
from jaxrobust.models.networks import NetworkSpec
from tests.reference.random_models import make_random_model
from tests.unit.models.test_model import TwoLayerNetwork


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("hf://owner/name", "hf://"),
        ("timm/name", "hf://"),
        ("timm/downloaded", "directory"),
        ("run/weights.pt", "file"),
    ],
)
def test_find_importer_selects_by_source(source, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in (tmp_path / "timm/downloaded/model.safetensors", tmp_path / "run/weights.pt"):
        path.parent.mkdir(parents=True)
        path.touch()
    assert expected in loading.find_importer(source).description


def test_is_importable_is_false_for_run_directory_with_weights_file(tmp_path):
    for name in ("config.json", "weights.pt", "train.json"):
        (tmp_path / name).touch()
    assert not loading.is_importable(tmp_path)


@pytest.mark.parametrize("source", ["runs/mistyped", object()], ids=["path", "object"])
def test_import_model_lists_importers_for_unrecognised_source(source):
    with pytest.raises(InputError, match=r"must be one of: .*a weights file"):
        loading.import_model(source)


def test_import_model_uses_new_table_entry_with_custom_network(monkeypatch):
    def load_module_class(source, options):
        spec = NetworkSpec(source)
        return make_random_model(
            Architecture("imported", 3, (8, 8, 1), *options.normalisation, spec=spec)
        )

    importer = Importer("a class", lambda source: isinstance(source, type), load_module_class)
    monkeypatch.setattr(loading, "IMPORTERS", (*loading.IMPORTERS, importer))
    model = loading.import_model(TwoLayerNetwork, (0.25, 1)).prepare_for_inference()
    assert model.architecture.mean == (0.25,)
    assert model(np.zeros((2, 8, 8, 1), np.float32)).shape == (2, 3)
