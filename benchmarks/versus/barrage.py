"""EoT-PGD on a barrage of five, beside torchattacks' on the same weights, images and cores.

PyTorch gets two implementations of the barrage: the paper's, a scikit-image pipeline with a
surrogate for each transform, and kornia's versions of the transforms that it has. Ours and
kornia's gradients are exact, and so need no surrogate's passes.
"""

import collections
import concurrent.futures
import itertools
import warnings
from collections.abc import Iterator

import jax
import kornia
import numpy as np
import torch
import torchattacks
from absl import app, flags, logging

from benchmarks.attacks import make_attack_timer
from benchmarks.barrage import sample_chains
from benchmarks.timing import ARCHITECTURES, format_target, measure_interleaved, time_call
from benchmarks.versus.networks import TorchNetwork, convert_to_torch
from jaxrobust import Barrage, Threat
from jaxrobust.attacks import Attack
from jaxrobust.configs import get_config
from tests.reference import skimage_barrage
from tests.reference.photographs import load_photographs
from tests.reference.random_models import make_random_model

_IMAGE_SIZES = flags.DEFINE_list("image_sizes", ["32", "224"], "The image sizes in pixels.")
_BUDGET = 8 / 255

Group = tuple[str, torch.Tensor, list[dict]]  # A transform, its images and their parameters.


def _make_color_shift(convert, convert_back):
    return lambda x, p: convert_back(convert(x) + torch.tensor(p["offsets"])[:, None, None])


def _get_window_shape(radius) -> tuple[int, int]:
    return (2 * int(np.ravel(radius)[0]) + 1,) * 2


def _apply_zoom(x, parameters):
    above, below, before, after = map(int, parameters["margins"])
    return kornia.geometry.resize(x[..., above:-below, before:-after], x.shape[2:])


def _make_straight_through(function):
    return lambda x, parameters: x + (function(x.detach(), parameters) - x.detach())


_COLOR, _ENHANCE, _FILTERS = kornia.color, kornia.enhance, kornia.filters
_KORNIA = {
    "precision": _make_straight_through(lambda x, _: _ENHANCE.posterize(x, 5)),
    "jpeg": lambda x, p: _ENHANCE.jpeg_codec_differentiable(x, torch.tensor([float(p["quality"])])),
    "noise": lambda x, _: x + 0.1 * torch.randn_like(x),
    "zoom": _apply_zoom,
    "hsv": _make_color_shift(_COLOR.rgb_to_hsv, _COLOR.hsv_to_rgb),
    "xyz": _make_color_shift(_COLOR.rgb_to_xyz, _COLOR.xyz_to_rgb),
    "lab": _make_color_shift(_COLOR.rgb_to_lab, _COLOR.lab_to_rgb),
    "yuv": _make_color_shift(_COLOR.rgb_to_yuv, _COLOR.yuv_to_rgb),
    "equalise": _make_straight_through(lambda x, _: _ENHANCE.equalize(x)),
    "clahe": _make_straight_through(lambda x, _: _ENHANCE.equalize_clahe(x.contiguous())),
    "grey_mix": lambda x, p: _COLOR.rgb_to_grayscale(x, torch.tensor(p["weights"])).expand_as(x),
    "blur": lambda x, p: _FILTERS.gaussian_blur2d(
        x, _get_window_shape(4 * p["sigma"] + 0.5), (float(p["sigma"][0]),) * 2
    ),
    "median": lambda x, p: _FILTERS.median_blur(x, _get_window_shape(p["radius"])),
    "mean": lambda x, p: _FILTERS.box_blur(x, _get_window_shape(p["radius"])),
}


class _Surrogate(torch.nn.Module):
    """The paper's six convolutions, with normalisation folded away and no planes of parameters."""

    def __init__(self) -> None:
        super().__init__()
        widths = get_config("surrogates").surrogate.widths
        shapes = zip((0, *widths), (*widths, 3), (5,) * len(widths) + (3,), strict=True)
        layers = (torch.nn.Conv2d(a + 3, b, size, padding="same") for a, b, size in shapes)
        self.layers = torch.nn.ModuleList(layers).requires_grad_(False)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = self.layers[0](images).relu_()
        for layer in self.layers[1:]:
            x = layer(torch.cat([x, images], 1)).relu_()
        return x


class _Barrage(torch.nn.Module):
    """Takes each position's images through their transforms, in one batch for each transform."""

    def __init__(self, chains: list, stage) -> None:
        super().__init__()
        self.chains = itertools.cycle(chains)
        self.stage = stage

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        for steps in zip(*itertools.islice(self.chains, len(images)), strict=True):
            groups = collections.defaultdict(list)
            for row, (name, _) in enumerate(steps):
                groups[name].append(row)
            outputs = self.stage(
                [(x, images[y], [steps[n][1] for n in y]) for x, y in groups.items()]
            )
            images = torch.cat(outputs)[np.argsort(np.concatenate(list(groups.values())))]
        return images


def _make_pipeline_stage():
    surrogate = _Surrogate().to(memory_format=torch.channels_last)
    pool = concurrent.futures.ThreadPoolExecutor(torch.get_num_threads())

    def submit_group(
        name: str, images: torch.Tensor, parameters: list[dict]
    ) -> Iterator[np.ndarray]:
        arrays = images.detach().permute(0, 2, 3, 1).contiguous().numpy().clip(0, 1)
        return pool.map(skimage_barrage.apply_transform, itertools.repeat(name), arrays, parameters)

    def stage(groups: list[Group]) -> list[torch.Tensor]:
        pending = [submit_group(*group) for group in groups]
        exact = [convert_to_torch(np.stack(list(results))) for results in pending]
        copies = [surrogate(x.contiguous(memory_format=torch.channels_last)) for _, x, _ in groups]
        return [x + (y - x.detach()) for x, y in zip(copies, exact, strict=True)]

    return stage


def _apply_kornia_stage(groups: list[Group]) -> list[torch.Tensor]:
    """In its favour, a group shares its first image's parameters, for all channels."""
    return [
        _KORNIA[name](x, parameters[0]).nan_to_num().clamp(0, 1) for name, x, parameters in groups
    ]


def compare_attacks(image_size: int, defense: Barrage, stage, min_speedup: float | None) -> str:
    """Compares the seconds for one sample's gradient, measured over full attack steps."""
    model = make_random_model(ARCHITECTURES[image_size]).prepare_for_inference()
    shape = ARCHITECTURES[image_size].image_shape
    batch_sizes = [16, 64, 128] if image_size < 100 else [2, 4, 8]
    images = load_photographs(shape)[np.arange(batch_sizes[-1]) % 4]
    chains = sample_chains(defense, jax.random.split(jax.random.key(0), 2 * len(images)), shape)

    def time_peer(count: int, sample_count: int) -> float:
        defended = torch.nn.Sequential(_Barrage(chains, stage), TorchNetwork(model))
        attack = torchattacks.EOTPGD(defended, _BUDGET, steps=1, eot_iter=sample_count)
        batch = convert_to_torch(images[:count]), torch.zeros(count, dtype=torch.long)
        return time_call(lambda: attack(*batch))[0] / (count * sample_count)

    time_peer(batch_sizes[0], batch_sizes[-1] // batch_sizes[0])  # To warm up.
    best_batch_size = min(batch_sizes, key=lambda count: time_peer(count, batch_sizes[-1] // count))
    count = jax.local_device_count() * (3 if image_size < 100 else 1)
    steps = 20 if image_size < 100 else 2
    first, time_ours = make_attack_timer(model, defense, images[:count], Threat(linf=_BUDGET))
    ours, peer = measure_interleaved(
        lambda: time_ours(Attack(steps=steps)),
        lambda: time_peer(best_batch_size, len(chains) // best_batch_size),
    )
    text = f"{image_size} px: ours {ours:.4g} s ({first:.0f} s for the first step),"
    text += f" theirs {peer:.4g} s"
    text += f" at a batch size of {best_batch_size}, which is {peer / ours:.1f} times as long"
    return (
        f"{text}; {format_target(f'at least {min_speedup} times', peer >= min_speedup * ours)}"
        if min_speedup
        else text
    )


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.ERROR)
    warnings.simplefilter("ignore")
    jax.config.update("jax_num_cpu_devices", torch.get_num_threads())
    kornia_barrage = Barrage(
        5, without=[x.name for x in Barrage().members() if x.name not in _KORNIA]
    )
    for image_size in map(int, _IMAGE_SIZES.value):
        print(
            "pipeline,",
            compare_attacks(image_size, Barrage(5), _make_pipeline_stage(), 2),
            flush=True,
        )
        print(
            "kornia,",
            compare_attacks(image_size, kornia_barrage, _apply_kornia_stage, None),
            flush=True,
        )


if __name__ == "__main__":
    app.run(main)
