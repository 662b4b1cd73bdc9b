"""The program that each public call compiles, with a bfloat16 ResNet-50 unless told otherwise."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from benchmarks.cuda.compilation import get_mesh
from jaxrobust import Barrage, Smoothing, Threat
from jaxrobust.attacks import Attack, EoT, Task, Victim
from jaxrobust.certification.registry import make_method
from jaxrobust.configs import get_config
from jaxrobust.data import Dataset
from jaxrobust.data.pipeline import iterate_training_batches
from jaxrobust.experiments.config import parse_config
from jaxrobust.experiments.training import make_classifier_trainer
from jaxrobust.models import Architecture, Model
from jaxrobust.runtime.backend import use_profile
from jaxrobust.runtime.compilation import convert_floats_to_arrays, partition_arrays
from jaxrobust.sampling import forward
from jaxrobust.sampling.aggregation import compute_scores, compute_votes

_EOT_SAMPLES = 8
_PIXEL_NOISE = Smoothing(pixel=0.5, disc=True)
_RESOLVABLE_NOISE = Smoothing(blur=4, translation=5, brightness=0.3, contrast=0.3)


class Program(NamedTuple):
    function: Callable
    arguments: tuple


@dataclasses.dataclass(frozen=True)
class Programs:
    """Each `make_` method returns a program for `sample_count` passes of the network."""

    architecture: Architecture
    sample_count: int

    def make_network_forward(self) -> Program:
        return Program(lambda model, x: model(x).argmax(-1), (self._model, self._images))

    def make_network_gradient(self) -> Program:
        gradient = jax.grad(lambda model, x: jax.nn.logsumexp(model(x)), argnums=1)
        return Program(gradient, (self._model, self._images))

    def make_barrage_gradient(self) -> Program:
        def run_both_passes(barrage, keys, images, cotangents):
            results, pull_back = jax.vjp(lambda x: barrage(keys, x), images)
            return results, pull_back(cotangents)

        keys = jax.random.split(jax.random.key(0), self.sample_count)
        return Program(run_both_passes, (Barrage(5), keys, self._images, self._images))

    def make_predict_smoothing(self) -> Program:
        """Also that of `certify` against ℓ₂."""
        return self._make_sampling(_PIXEL_NOISE, compute_votes)

    def make_predict_barrage(self) -> Program:
        return self._make_sampling(Barrage(5), compute_scores)

    def make_certify_resolvable(self) -> Program:
        return self._make_sampling(_RESOLVABLE_NOISE, compute_votes)

    def make_certify_rotation(self) -> Program:
        shape = self.architecture.image_shape
        method = make_method(Threat(rotation=30), _PIXEL_NOISE, 0.001, shape)
        return self._make_sampling(_PIXEL_NOISE, compute_votes, method.problem.render)

    def make_attack(self) -> Program:
        return self._make_attack_step(None, 1)

    def make_attack_smoothing(self) -> Program:
        return self._make_attack_step(_PIXEL_NOISE, _EOT_SAMPLES)

    def make_attack_barrage(self) -> Program:
        return self._make_attack_step(Barrage(5), _EOT_SAMPLES)

    def make_train_smoothing(self) -> Program:
        return self._make_training_step("smoothing")

    def make_train_barrage(self) -> Program:
        return self._make_training_step("barrage")

    @property
    def _images(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.sample_count, *self.architecture.image_shape), "float32")

    @property
    def _model(self) -> Model:
        variables = jax.tree.map(
            lambda x: np.ones(x.shape, x.dtype), self.architecture.get_variable_shapes()
        )
        return Model(self.architecture, variables).prepare_for_inference("bfloat16")

    def _make_sampling(self, defense, readout: Callable, render: Callable | None = None) -> Program:
        arrays, combine = partition_arrays((self._model, convert_floats_to_arrays(defense), render))
        chunk = forward.ForwardChunk(
            np.zeros((4, *self.architecture.image_shape), np.float32),
            np.zeros((self.sample_count, 5), np.int32),
            np.zeros((self.sample_count, 3), np.float32),
        )
        program = forward.ForwardProgram(combine, readout)
        return Program(program, ((jax.random.key(0), arrays), chunk))

    def _make_attack_step(self, defense, samples: int) -> Program:
        attack = Attack(estimator=EoT(samples))
        count = self.sample_count // samples
        images = np.zeros((count, *self.architecture.image_shape), np.float32)
        task = Task.pose(jax.random.key(0), images, [0] * count, threat=Threat(linf=8 / 255))
        victim = Victim(self._model, convert_floats_to_arrays(defense), self.sample_count)
        return Program(attack.step, (victim, task, attack.init(task)))

    def _make_training_step(self, defense: str) -> Program:
        images = np.zeros(self._images.shape, np.uint8)
        data = Dataset(images, *[np.arange(self.sample_count) % 2] * 2)
        config = get_config("demo")
        config.update(defense=defense, model={"name": self.architecture.name, "dtype": "bfloat16"})
        config.train.copies, config.threat.rotation = 1, 30 if defense == "smoothing" else 0
        trainer = make_classifier_trainer(parse_config(config), data)
        with use_profile("gpu"):
            step = trainer.make_step(get_mesh())
        batch = next(iterate_training_batches(data, self.sample_count, 0))
        return Program(step, (jax.eval_shape(trainer.init_state), batch))


PROGRAM_NAMES = [name.removeprefix("make_") for name in vars(Programs) if name.startswith("make_")]
