"""The strength of our PGD and APGD beside those of torchattacks and Foolbox, with no defense.

It needs torch, torchattacks and foolbox, which jaxrobust does not depend on. They attack the very
same JAX model through a wrapper, so this says nothing about their speed.
"""

import warnings

import foolbox
import jax
import numpy as np
import torch
import torchattacks
from absl import app, flags, logging

import jaxrobust
from jaxrobust.data import load_dataset
from jaxrobust.runtime.batching import map_in_batches
from jaxrobust.sampling.statistics import compute_paired_interval, format_accuracy

_RUN = flags.DEFINE_string("run", None, "The run whose model to attack.", required=True)
_DATA = flags.DEFINE_string("data", None, "The test images.", required=True)
_EVERY = flags.DEFINE_integer("every", 50, "Attack every n-th of them.")
_STEPS = flags.DEFINE_integer("steps", 20, "The steps of every attack.")
_LINF = flags.DEFINE_float("linf", 1 / 255, "The L∞ budget; 0 omits it.")
_L2 = flags.DEFINE_float("l2", 0.15, "The L₂ budget; 0 omits it.")

_BATCH_SIZE = 10  # The peers vary their batch size, and each new size would be compiled.
_pull_back = jax.jit(lambda model, images, weights: jax.vjp(model, images)[1](weights)[0])


def _convert_to_nchw(images: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(images).permute(0, 3, 1, 2).contiguous()


class _Wrapper(torch.nn.Module):
    def __init__(self, model) -> None:
        super().__init__()
        self.device_marker = torch.nn.Parameter(torch.zeros(()))  # torchattacks reads its device.

        class Call(torch.autograd.Function):
            @staticmethod
            def forward(context, images):
                context.images = images.detach().permute(0, 2, 3, 1).numpy().copy()
                return torch.from_numpy(map_in_batches(model, _BATCH_SIZE, context.images))

            @staticmethod
            def backward(context, weights):
                arrays = context.images, weights.numpy()
                return _convert_to_nchw(
                    map_in_batches(lambda *x: _pull_back(model, *x), _BATCH_SIZE, *arrays)
                )

        self.call = Call.apply

    def forward(self, images):
        return self.call(images)


def _make_peer_attacks(network: _Wrapper, norm: str, radius: float) -> dict[str, dict]:
    """For each of our attacks, the peers' of the same kind, with the same steps and step size."""
    steps, is_linf = _STEPS.value, norm == "linf"
    size = (2.5 if is_linf else 8) / steps
    pgd = torchattacks.PGD if is_linf else torchattacks.PGDL2
    foolbox_pgd = foolbox.attacks.LinfPGD if is_linf else foolbox.attacks.L2PGD
    wrapped = foolbox.PyTorchModel(network, (0, 1))

    def make_apgd(loss: str):
        return torchattacks.APGD(network, "Linf" if is_linf else "L2", radius, steps, loss=loss)

    return {
        "pgd": {
            "torchattacks": pgd(network, radius, size * radius, steps),
            "Foolbox": lambda *x: foolbox_pgd(rel_stepsize=size, steps=steps)(
                wrapped, *x, epsilons=radius
            )[1],
        },
        "apgd_ce": {"torchattacks": make_apgd("ce")},
        "apgd_dlr": {"torchattacks": make_apgd("dlr")},
    }


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.ERROR)
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    model = jaxrobust.load_model(_RUN.value)
    data = load_dataset(_DATA.value)[:: _EVERY.value]
    images = np.float32(data.images) / 255
    batch = _convert_to_nchw(images), torch.from_numpy(data.labels)
    for norm, radius in (("linf", _LINF.value), ("l2", _L2.value)):
        if not radius:
            continue
        options = {"key": jax.random.key(0), "threat": jaxrobust.Threat(**{norm: radius})}
        options |= {"steps": _STEPS.value, "checks": False}
        for name, peers in _make_peer_attacks(_Wrapper(model).eval(), norm, radius).items():
            ours = jaxrobust.attack(model, images, data.labels, attacks=name, **options).top1
            print(f"{norm}={radius:.4g} {name}: {format_accuracy(ours)} of {len(data)} are robust")
            for library, run in peers.items():
                adversarial = run(*batch).detach().permute(0, 2, 3, 1).numpy()
                theirs = map_in_batches(model, _BATCH_SIZE, adversarial).argmax(1) == data.labels
                low, high = compute_paired_interval(ours, theirs)
                print(
                    f"    {library}: {format_accuracy(theirs)}; ours less theirs {low:+.1%} to "
                    f"{high:+.1%}; only ours breaks {(ours < theirs).sum()}, "
                    f"only theirs {(ours > theirs).sum()}",
                    flush=True,
                )


if __name__ == "__main__":
    app.run(main)
