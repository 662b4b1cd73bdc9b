"""The loops that PyTorch users write, on the same weights: eager, bfloat16 and channels-last."""

from collections.abc import Callable

import torch

from benchmarks.timing import measure_steady_seconds
from benchmarks.versus.networks import TorchNetwork
from jaxrobust.models import Model


def measure_pytorch_rates(model: Model, batch_size: int) -> dict[str, float]:
    """Returns the passes per second of each loop, on a GPU if PyTorch has one.

    The loops with noise are those of Cohen et al.'s certification, and of EoT-PGD.
    """
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.benchmark = True
    network = TorchNetwork(model)
    network.move_to(device, torch.bfloat16 if device == "cuda" else torch.float32)
    images = torch.rand(batch_size, *model.architecture.image_shape, device=device)
    images = images.permute(0, 3, 1, 2)

    def count_votes(add_noise: Callable) -> int:
        with torch.inference_mode():
            return network(add_noise(images)).argmax(1).bincount().argmax().item()

    def take_attack_step(add_noise: Callable) -> float:
        inputs = images.clone().requires_grad_()
        loss = network(add_noise(inputs)).float().logsumexp(1).sum()
        (gradient,) = torch.autograd.grad(loss, inputs)
        return (images + gradient.sign() / 255).clamp(0, 1).sum().item()

    noises = {"": lambda x: x, "_smoothing": lambda x: x + 0.25 * torch.randn_like(x)}
    return {
        name + suffix: batch_size / measure_steady_seconds(lambda run=run, noise=noise: run(noise))
        for name, run in (("predict", count_votes), ("attack", take_attack_step))
        for suffix, noise in noises.items()
    }
