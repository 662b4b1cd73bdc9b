"""The import of PyTorch modules, and of timm and transformers directories."""

import json
import sys
import types

import jax
import numpy as np
import platformdirs
import pytest
from PIL import Image

from jaxrobust import InputError, Smoothing, Threat, attack, certify, load_model, predict
from jaxrobust.data import Preprocessing
from jaxrobust.experiments.evaluating import evaluate
from tests.helpers import make_small_config, read_examples

torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")
nn = torch.nn

IMAGE_SHAPE = (8, 8, 3)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def make_module(function=torch.tanh, channel_count=3):
    """Returns a classifier in training mode, which applies `function` to its feature maps."""
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Conv2d(channel_count, 4, 3, 2, 1),
        nn.BatchNorm2d(4),
        Apply(function),
        nn.Dropout(),
        nn.Flatten(),
        nn.Linear(64, 3),
    )
    module(torch.rand(4, channel_count, 8, 8))  # This sets the batch statistics.
    return module


def assert_same_classifier(model, module, images):
    """Compares the logits, and the gradient of the first one."""
    tensor = torch.tensor(images, requires_grad=True)
    logits = module(tensor.permute(0, 3, 1, 2))
    logits[:, 0].sum().backward()
    np.testing.assert_allclose(model(images), logits.detach(), atol=1e-5)
    gradient = jax.jit(jax.grad(lambda x: model(x)[:, 0].sum()))(images)
    np.testing.assert_allclose(gradient, tensor.grad, atol=1e-5)


@pytest.fixture(autouse=True)
def _use_empty_import_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda _: tmp_path / "cache")


@pytest.fixture
def images(rng):
    return rng.random((5, *IMAGE_SHAPE), np.float32)


def test_load_model_converts_module_in_eval_mode_without_changing_it(images):
    module = make_module()
    model = load_model(module, image_shape=IMAGE_SHAPE, mean=0.25, std=0.5)
    assert all(layer.training for layer in module.modules())
    assert all(parameter.requires_grad for parameter in module.parameters())
    assert jax.tree.leaves(model)
    module.eval()
    assert_same_classifier(model, lambda x: module((x - 0.25) / 0.5), images)


def test_load_model_uses_callback_for_data_dependent_branch(images, key):
    module = make_module(lambda x: x.tanh() if x.max() < 100 else x).eval()
    with pytest.warns(UserWarning, match="PyTorch will run it on the host"):
        model = load_model(module, image_shape=IMAGE_SHAPE)
    assert_same_classifier(model, module, images)
    labels = model(images).argmax(1)
    result = attack(model, images, labels, key=key, threat=Threat(linf=0.5), attacks="pgd", steps=5)
    assert (model(result.images).argmax(1) != labels).all()


def test_load_model_rejects_module_whose_export_has_another_gradient():
    module = make_module(lambda x: x.tanh() + x.detach())
    with pytest.raises(InputError, match="input gradients differ"):
        load_model(module, image_shape=IMAGE_SHAPE)


def test_load_model_rejects_module_that_mixes_images():
    module = make_module(lambda x: x + x.mean(0, keepdim=True))
    with pytest.raises(InputError, match="rest of the batch"):
        load_model(module, image_shape=IMAGE_SHAPE)


@pytest.mark.parametrize(
    ("make_source", "image_shape", "message"),
    [
        (make_module, None, "Pass image_shape"),
        (make_module, (3, 8, 8), r"fails on NCHW images .* \(3, 8, 8\)"),
        (lambda: Apply(lambda x: (x, x)), IMAGE_SHAPE, "returned tuple"),
        (lambda: timm.create_model("test_resnet"), IMAGE_SHAPE, "pass the mean and std"),
    ],
)
def test_load_model_rejects_invalid_module_or_arguments(make_source, image_shape, message):
    with pytest.raises(InputError, match=message):
        load_model(make_source(), image_shape=image_shape)


def test_library_functions_refer_module_to_load_model(images, key):
    module = make_module()
    labels = np.zeros(len(images), int)
    smoothing = Smoothing(pixel=0.25)
    calls = [
        lambda: attack(module, images, labels, key=key, threat=Threat(linf=0.1)),
        lambda: certify(module, images, key=key, threat=Threat(l2=0.1), smoothing=smoothing),
        lambda: predict(module, images, key=key, defense=smoothing),
    ]
    for call in calls:
        with pytest.raises(InputError, match=r"jaxrobust\.load_model\(module"):
            call()


def test_evaluate_scores_module_that_import_reference_returns(small_data, tmp_path, monkeypatch):
    module = make_module(channel_count=1).eval()
    monkeypatch.setitem(sys.modules, "user_code", types.SimpleNamespace(load=lambda: module))
    config = make_small_config(small_data, defense="none", threat__rotation=0)
    config.model.run = "user_code:load"
    rows = evaluate(config, tmp_path / "run")
    pixels = np.load(small_data)["images"][: len(rows)] / np.float32(255)
    expected = module(torch.tensor(pixels).permute(0, 3, 1, 2)).argmax(1).tolist()
    assert [row["label"]["mean"][0][0] for row in rows] == expected


def test_load_model_caches_timm_directory_with_its_metadata(tmp_path, images, monkeypatch):
    arguments = {"img_size": 8, "patch_size": 4, "depth": 1}
    module = timm.create_model("test_vit", num_classes=2, **arguments).eval()
    torch.save(module.state_dict(), tmp_path / "pytorch_model.bin")
    fields = {"input_size": [3, 8, 8], "mean": [0.25] * 3, "std": [0.5] * 3, "crop_pct": 0.9}
    config = {
        "architecture": "test_vit",
        "num_classes": 2,
        "label_names": ["cat", "dog"],
        "model_args": arguments,
        "pretrained_cfg": fields | {"interpolation": "bicubic"},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    first = load_model(tmp_path)
    assert_same_classifier(first, lambda x: module((x - 0.25) / 0.5), images)

    monkeypatch.setitem(sys.modules, "timm", None)
    second = load_model(tmp_path, image_shape=IMAGE_SHAPE)
    assert second.fingerprint() == first.fingerprint()
    assert second.architecture == first.architecture
    assert second.architecture.class_names == ("cat", "dog")
    assert second.preprocessing == Preprocessing(0.9, "bicubic")

    (tmp_path / "config.json").write_text(json.dumps(config | {"global_pool": "avg"}))
    with pytest.raises(InputError, match=r"pip install 'jaxrobust\[torch\]'"):
        load_model(tmp_path)


def make_transformers_config():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 8, "patch_size": 4}
    return transformers.ViTConfig(
        num_hidden_layers=1, num_attention_heads=2, id2label={0: "cat", 1: "dog"}, **sizes
    )


def test_load_model_reproduces_transformers_processor_and_model(tmp_path, rng):
    module = transformers.ViTForImageClassification(make_transformers_config()).eval()
    processor = transformers.ViTImageProcessor(
        size={"height": 8, "width": 8}, image_mean=[0.1, 0.2, 0.3], image_std=[0.4, 0.5, 0.6]
    )
    module.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    model = load_model(tmp_path)
    assert (model.architecture.mean, model.architecture.std) == ((0.1, 0.2, 0.3), (0.4, 0.5, 0.6))
    assert model.architecture.class_names == ("cat", "dog")
    photograph = Image.fromarray(rng.integers(256, size=(12, 30, 3), dtype=np.uint8))
    pixels = np.asarray(model.preprocessing.resize_image(photograph, 8))
    expected = module(**processor(photograph, return_tensors="pt")).logits.detach()
    np.testing.assert_allclose(model(pixels[None]), expected, atol=1e-3)


def test_load_model_rejects_transformers_backbone_without_head(tmp_path):
    transformers.ViTModel(make_transformers_config()).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"weights lack classifier\.bias"):
        load_model(tmp_path)


def test_load_model_does_not_run_code_in_transformers_directory(tmp_path):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'marker')!r}, 'w')")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(InputError, match="transformers cannot load it"):
        load_model(tmp_path)
    assert not (tmp_path / "marker").exists()


def test_guide_attacks_module():
    (code,) = [code for code in read_examples("models.md", "python") if "import torch" in code]
    names = {}
    exec(code, names)
    assert names["result"].images.shape == names["images"].shape
