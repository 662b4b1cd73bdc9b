import re
import runpy

import numpy as np
import pytest

from jaxrobust import Smoothing, Threat, attack, certify
from jaxrobust.attacks import ATTACKS, SEARCHES
from jaxrobust.certification.registry import METHODS
from jaxrobust.configs.base import make_base_config
from jaxrobust.defenses.barrage.registry import get_builtin_transforms
from jaxrobust.runs.directory import flatten_fields
from tests.helpers import (
    DOCS,
    ROOT,
    read_examples,
    read_shell_examples,
    run_command,
    write_image_directory,
    write_weights,
)
from tests.reference.oracles import make_linear_classifier


def run_examples(page):
    names = {}
    for code in read_examples(page, "python"):
        exec(code, names)
    return names


def test_library_example_certifies_every_image():
    assert run_examples("library.md")["result"].certified.all()


def test_threat_examples_certify_every_image():
    assert run_examples("threats.md")["result"].certified.all()


def test_attack_examples_compute_gradient():
    assert (run_examples("attacks.md")["gradient"][0] > 0).all()


def test_attacks_page_lists_every_attack():
    assert all(
        f"`{name}`" in (DOCS / "attacks.md").read_text("utf-8") for name in (*ATTACKS, *SEARCHES)
    )


def test_barrage_examples_define_working_transforms(key):
    fog, sharpen = run_examples("barrage.md")["barrage"].extra
    image = np.full((4, 4, 3), 0.2, np.float32)
    assert 0.2 < fog.on_device(image, fog.parameters(key, image.shape)).mean() < 0.6
    np.testing.assert_allclose(sharpen.on_host(image, {}), image)


def test_barrage_page_lists_every_transform():
    page = (DOCS / "barrage.md").read_text("utf-8")
    assert all(
        f"`{x.name}`" in page and f"| `{x.group}` |" in page for x in get_builtin_transforms()
    )


def test_config_example_returns_config():
    assert run_examples("command.md")["get_config"]().model.name == "resnet20"


@pytest.mark.parametrize("field", dict(flatten_fields(make_base_config().to_dict())))
def test_command_page_describes_config_field(field):
    *section, name = field.split(".")
    pattern = rf"^\| `{''.join(section)}[^|]*\b{name}`"
    assert re.search(pattern, (DOCS / "command.md").read_text("utf-8"), re.MULTILINE)


def test_api_reference_matches_docstrings():
    assert runpy.run_path(str(DOCS / "api.py"))["render_reference"]() == (
        DOCS / "api.md"
    ).read_text("utf-8")


def test_photographs_guide_produces_report(tmp_path, monkeypatch, rng):
    """It uses TSS's MNIST network instead of a ResNet-50, one transform, and minimal budgets."""
    monkeypatch.chdir(tmp_path)
    for split in ("train", "test"):
        images = rng.integers(256, size=(10, 30, 40, 3), dtype="u1")
        write_image_directory(tmp_path / "photos" / split, images, list("abcdefghij"))
    write_weights(tmp_path / "small.safetensors", "mnist", "1.")
    others = ",".join(x.name for x in get_builtin_transforms() if x.name != "precision")
    overrides = {"data.size": 28, "data.grey": True, "data.every": 9, "train.epochs": 1}
    overrides |= {"train.batch_size": 8, "barrage.without": others, "train.k": 1, "evaluate.k": 1}
    overrides |= {
        "attack.k": 1,
        "attack.names": "fgsm",
        "attack.samples": 1,
        "certify.max_draws": 400,
    }
    overrides |= {"weights.mean": 0.5, "weights.std": 0.5}
    for argv in read_shell_examples("photos.md"):
        argv = [x.replace("resnet50.pth", "small.safetensors") for x in argv]
        argv += [f"--config.{x}={y}" for x, y in overrides.items() if argv[1] != "report"]
        run_command(*argv[1:])
    file_names = {path.name for path in (tmp_path / "runs/report").iterdir()}
    assert {
        "attack_linf.pdf",
        "examples_2.png",
        "certified_rotation.png",
        "ranges_1.png",
    } <= file_names
    assert {"report.md", "evaluate.csv", "certify.tex"} <= file_names
    assert "lack the clean images" not in (tmp_path / "runs/report/report.md").read_text()


def test_architecture_example_adds_certification_method(key, monkeypatch):
    monkeypatch.setitem(METHODS, "hoeffding", run_examples("architecture.md")["HoeffdingMethod"])
    images = np.float32([0.9, 0.52]).reshape(2, 1, 1, 1)  # 0.4 and 0.02 from the boundary.
    options = {"threat": Threat(l2=0.1), "smoothing": Smoothing(pixel=0.1), "method": "hoeffding"}
    result = certify(make_linear_classifier(1, 0.5), images, key=key, **options)
    assert result.certified.tolist() == [True, False]


def test_architecture_example_adds_attack(key, monkeypatch):
    monkeypatch.setitem(ATTACKS, "corners", run_examples("architecture.md")["RandomCorners"]())
    images = np.float32([0.9, 0.55]).reshape(2, 1, 1, 1)
    options = {"threat": Threat(linf=0.1), "attacks": "corners", "checks": False}
    result = attack(make_linear_classifier(1, 0.5), images, [1, 1], key=key, **options)
    assert result.top1.tolist() == [1, 0]


@pytest.mark.parametrize(
    "page", ["README.md", *sorted(f"docs/{x.name}" for x in DOCS.glob("*.md"))]
)
def test_page_names_only_existing_source_paths(page):
    text = (ROOT / page).read_text("utf-8")
    directories = "|".join(["jaxrobust", "tests", "benchmarks", "launch", "configs"])
    paths = re.findall(rf"`((?:{directories})/[\w/.]+)`", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_custom_code_examples_train_and_attack_network():
    names = run_examples("custom.md")
    test = names["test"]
    clean_accuracy = np.mean(names["network"](test.images / 255).argmax(1) == test.labels)
    # Without adversarial training, this network keeps about 12% at the same budget.
    assert 0.4 < names["nnx_result"].top1.mean() < clean_accuracy
    assert 0.3 < names["defended_result"].top1.mean() < clean_accuracy
    expected = names["classifier"](test.images / np.float32(255)).argmax(1)
    np.testing.assert_array_equal(names["prediction"].label, expected)
