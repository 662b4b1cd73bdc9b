"""Compares imported models with PyTorch, on logits and input gradients. It needs the torch extra.

python -m benchmarks.imports --results=imports.jsonl

Each attempt is appended to the file. A relaunch skips the models that have a row, and with
--retry, tries again those whose last attempt failed.
"""

import json
import tempfile
import time
from pathlib import Path

import jax
import timm
import torch
import transformers
from absl import app, flags

from jaxrobust import load_model
from jaxrobust.models.importers import hub
from jaxrobust.models.importers.torch_module import export_and_verify
from jaxrobust.models.importers.torch_runner import TorchRunner
from jaxrobust.models.importers.verification import ImportErrors, measure_errors

_RESULTS = flags.DEFINE_string("results", "imports.jsonl", "The file of attempts.")
_RETRY = flags.DEFINE_bool("retry", False, "Whether to try the failed models again.")
_MODELS = flags.DEFINE_list("models", None, "The models to try, if not all.")

MAX_LOGIT_ERROR = 1e-4
MAX_GRADIENT_ERROR = 1e-2

# One small variant from each of 50 of timm's source files. The list was fixed before any was tried.
TIMM_ARCHITECTURES = """
    resnet10t vit_tiny_patch16_224 convnext_atto efficientnet_b0 mobilenetv3_small_050
    swin_tiny_patch4_window7_224 densenet121 regnetx_002 vgg11_bn deit_tiny_distilled_patch16_224
    mixer_s32_224 inception_v3 legacy_xception resnetv2_18 nf_regnet_b0
    poolformer_s12 pvt_v2_b0 levit_128s mobilevit_xxs coatnet_pico_rw_224
    eva02_tiny_patch14_224 xcit_nano_12_p16_224 cait_xxs24_224 pit_ti_224 crossvit_tiny_240
    convit_tiny coat_lite_tiny ghostnet_050 rexnet_100 resnest14d
    skresnet18 dla46_c dpn48b hrnet_w18_small cs3darknet_s
    ese_vovnet19b_slim_dw edgenext_xx_small efficientformerv2_s0 efficientvit_b0 fastvit_t8
    focalnet_tiny_srf davit_tiny tiny_vit_5m_224 repvit_m0_9 hgnetv2_b0
    mambaout_femto inception_next_atto halonet26t volo_d1_224 sequencer2d_s
""".split()  # noqa: SIM905
HUB_MODELS = [
    "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "timm/convnext_atto.d2_in1k",
    "timm/resnet18.a1_in1k",
    "timm/resnet50.tv_in1k",
    "hf://microsoft/resnet-50",
    "hf://google/vit-base-patch16-224",
]
WIDE_RESNET = "wide_resnet_16_4_silu"

_SMALL_IMAGE_SIZE = 96  # In pixels, for the architectures that take any size.


class WideBlock(torch.nn.Module):
    """Zagoruyko and Komodakis's pre-activation block, with SiLU."""

    def __init__(self, input_width: int, width: int, stride: int) -> None:
        super().__init__()
        nn = torch.nn
        self.activation = nn.Sequential(nn.BatchNorm2d(input_width), nn.SiLU())
        self.residual = nn.Sequential(
            nn.Conv2d(input_width, width, 3, stride, 1, bias=False),
            nn.BatchNorm2d(width),
            nn.SiLU(),
            nn.Conv2d(width, width, 3, 1, 1, bias=False),
        )
        self.shortcut = None
        if input_width != width:
            self.shortcut = nn.Conv2d(input_width, width, 1, stride, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        activated = self.activation(x)
        return self.residual(activated) + (x if self.shortcut is None else self.shortcut(activated))


def make_wide_resnet() -> torch.nn.Module:
    nn = torch.nn
    layers = [nn.Conv2d(3, 16, 3, 1, 1, bias=False)]
    for input_width, width, stride in ((16, 64, 1), (64, 128, 2), (128, 256, 2)):
        layers += [WideBlock(input_width, width, stride), WideBlock(width, width, 1)]
    head = [nn.BatchNorm2d(256), nn.SiLU(), nn.AvgPool2d(8), nn.Flatten(), nn.Linear(256, 10)]
    return nn.Sequential(*layers, *head)


@torch.no_grad()
def randomize_state(module: torch.nn.Module, image_shape: tuple[int, ...]) -> None:
    """Perturbs the parameters that start as constants, and measures the batch statistics.

    A zero or tiny initial scale would otherwise hide a residual branch from the comparison.
    """
    for parameter in module.parameters():
        if parameter.min() == parameter.max():
            parameter.add_(0.1 * torch.randn_like(parameter))
    module.eval()
    for layer in module.modules():
        if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
            layer.momentum = 0.9  # The rest of the initial variance keeps it away from 0.
            layer.train()
    height, width, channel_count = image_shape
    colors = torch.rand(4, channel_count, 1, 1)
    module((torch.rand(4, channel_count, height, width) + colors) / 2)


def compare_random_model(name: str) -> ImportErrors:
    """Returns the errors of an export with random weights. There is no fallback to a callback."""
    torch.manual_seed(0)
    if name == WIDE_RESNET:
        module = make_wide_resnet()
        image_size = 32
    else:
        module = timm.create_model(name, num_classes=10)
        config = module.pretrained_cfg
        image_size = max(config.get("min_input_size", [0])[-1], _SMALL_IMAGE_SIZE)
        if config.get("fixed_input_size"):
            image_size = config["input_size"][-1]
    image_shape = (image_size, image_size, 3)
    randomize_state(module, image_shape)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        return export_and_verify(TorchRunner(module, image_shape), (0, 1), path)[1]


def compare_hub_model(source: str) -> ImportErrors:
    """Returns the errors of `load_model`, against the module that the library itself loads."""
    directory = hub.download_file(source, "config.json").parent
    model = load_model(source)
    if source.startswith("timm/"):
        module = timm.create_model(f"local-dir:{directory}", pretrained=True)
    else:
        module = transformers.AutoModelForImageClassification.from_pretrained(directory)
    runner = TorchRunner(module, model.architecture.image_shape)
    return measure_errors(model, runner.compute_reference(model.architecture))


def run_attempt(name: str) -> dict[str, object]:
    start = time.process_time()
    try:
        errors = compare_hub_model(name) if name in HUB_MODELS else compare_random_model(name)
        passed = errors.outputs <= MAX_LOGIT_ERROR and errors.gradients <= MAX_GRADIENT_ERROR
        outcome = {"passed": passed, **errors._asdict()}
    except Exception as error:
        outcome = {"passed": False, "error": f"{type(error).__name__}: {error}"}
    jax.clear_caches()
    return {"model": name, **outcome, "cpu_seconds": round(time.process_time() - start, 1)}


def read_attempts(path: Path) -> dict[str, list[dict]]:
    """Returns each model's attempts, in order."""
    attempts = {}
    for row in map(json.loads, path.read_text().splitlines() if path.exists() else []):
        attempts.setdefault(row["model"], []).append(row)
    return attempts


def print_summary(title: str, names: list[str], attempts: dict[str, list[dict]]) -> None:
    histories = [attempts[name] for name in names if name in attempts]
    first_count, last_count = (
        sum(rows[index]["passed"] for rows in histories) for index in (0, -1)
    )
    print(
        f"{title}: {len(histories)} of {len(names)} ran; {first_count} passed at the first attempt "
        f"and {last_count} at the last."
    )
    for *_, row in histories:
        if not row["passed"]:
            print(f"    {row}")


def main(_: list[str]) -> None:
    path = Path(_RESULTS.value)
    other_models = [WIDE_RESNET, *HUB_MODELS]
    for name in _MODELS.value or [*TIMM_ARCHITECTURES, *other_models]:
        rows = read_attempts(path).get(name)
        if rows is None or (_RETRY.value and not rows[-1]["passed"]):
            line = json.dumps(run_attempt(name))
            print(line, flush=True)
            with path.open("a") as file:
                print(line, file=file)
    print_summary("timm architectures", TIMM_ARCHITECTURES, read_attempts(path))
    print_summary("Hub models and the WideResNet", other_models, read_attempts(path))


if __name__ == "__main__":
    app.run(main)
