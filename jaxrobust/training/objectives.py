"""The examples, loss and validation of a classifier and of a BPDA surrogate."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.data import Dataset
from jaxrobust.data.pipeline import Batch
from jaxrobust.defenses import Transform
from jaxrobust.defenses.barrage.chain import run_chains
from jaxrobust.defenses.barrage.registry import get_builtin_transforms
from jaxrobust.defenses.barrage.stages import Chains, ChainSpec
from jaxrobust.defenses.barrage.transform import Parameters
from jaxrobust.defenses.surrogate import Surrogate, SurrogateArchitecture, sample_parameter_vectors
from jaxrobust.models.model import Architecture, Model, Variables
from jaxrobust.plugins import import_callable, is_import_reference
from jaxrobust.runs import schema
from jaxrobust.runs.code_identity import CodeIdentity
from jaxrobust.runs.custom_code import identify_network, identify_parametric, identify_transform
from jaxrobust.runs.encoding import encode_defense
from jaxrobust.runs.rows import SurrogateErrors
from jaxrobust.runs.schema import Json
from jaxrobust.runtime.batching import ceil_div, map_in_batches
from jaxrobust.runtime.rng import RngStream
from jaxrobust.runtime.tracing import trace_function
from jaxrobust.sampling import predict
from jaxrobust.training.adversarial import Adversary
from jaxrobust.training.augmentation import Augmentation
from jaxrobust.training.losses import compute_augmix_loss, compute_consistency_loss
from jaxrobust.training.trainer import Metrics, Trainer, TrainState
from jaxrobust.validation import convert_to_float

_MAX_VALIDATION_IMAGES = 1000


@dataclasses.dataclass(frozen=True)
class ClassifierTrainer(Trainer):
    """Minimises the consistency loss, or AugMix's, over defended copies of each image.

    Attributes:
        model: The network to train.
        augmentation: Makes the copies.
        consistency: The weight of the KL term of `compute_consistency_loss`.
        entropy: The weight of its entropy term.
        ensemble: Whether its cross-entropy is that of the copies' mean softmax.
        augmix: If positive, the weight in `compute_augmix_loss`, which is then the loss.
        adversary: Attacks each image before it is copied, or None.
    """

    model: Architecture
    augmentation: Augmentation
    consistency: float
    entropy: float
    ensemble: bool
    augmix: float
    adversary: Adversary | None

    def init_variables(self, key: jax.Array) -> Variables:
        return self.model.init(key)

    def make_examples(
        self, key: jax.Array, variables: Variables, batch: Batch
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the copies, with shape (images, copies, height, width, channels), and labels."""
        augmentation = self.augmentation
        labels = jnp.asarray(batch.labels)
        if self.adversary is None:
            return augmentation(key, batch), labels
        batch = augmentation.shift_and_flip(key, batch)
        attacked = self.adversary(Model(self.model, variables), augmentation.defense, key, batch)
        return augmentation.make_copies(key, batch._replace(images=attacked)), labels

    def compute_metrics(
        self, key: jax.Array, variables: Variables, examples: tuple[jax.Array, jax.Array]
    ) -> tuple[Metrics, Variables]:
        copies, labels = examples
        images = copies.reshape(-1, *copies.shape[2:])
        logits, statistics = self.model.apply(variables, images, train=True, key=key)
        logits = logits.reshape(*copies.shape[:2], -1)
        if self.augmix:
            loss = compute_augmix_loss(logits, labels, self.augmix)
        else:
            loss = compute_consistency_loss(
                logits,
                labels,
                consistency=self.consistency,
                entropy=self.entropy,
                ensemble=self.ensemble,
            )
        return {"loss": loss, "accuracy": (logits.argmax(-1) == labels[:, None]).mean()}, statistics

    def compute_validation_metrics(
        self, held_out: Dataset, variables: Variables
    ) -> dict[str, float]:
        """Returns the accuracy on up to 1,000 of `held_out`, with one sample of the defense."""
        data = held_out[:: ceil_div(len(held_out), _MAX_VALIDATION_IMAGES)].load_into_memory()
        model = Model(self.model, variables).prepare_for_inference(self.model.dtype)
        defense = self.augmentation.defense
        prediction = predict(
            model, data.images, key=self.key, defense=defense, samples=1, rule="mean", ids=data.ids
        )
        return {"accuracy": float(np.mean(prediction.label == data.labels))}

    def encode_settings(self) -> Json:
        augmentation = self.augmentation
        settings = schema.CLASSIFIER_TRAINING.encode(self) | {
            "model": schema.ARCHITECTURE.encode(self.model),
            "augmentation": schema.AUGMENTATION.encode(augmentation)
            | encode_defense(augmentation.defense, self.model.image_shape),
            "adversary": self.adversary and schema.ADVERSARY.encode(self.adversary),
        }
        if is_import_reference(self.model.name):
            settings["network"] = {"code": identify_network(self.model)}
        if is_import_reference(self.model.name) or is_import_reference(self.optimizer):
            settings["code"] = self._identify_training_code()
        return settings

    def _identify_training_code(self) -> CodeIdentity:
        """Returns the identity of the network in training mode together with the optimizer."""
        digest, _, _ = trace_function(self._call_custom_code, jax.eval_shape(self.init_state))
        roots = [
            import_callable(name)
            for name in (self.model.name, self.optimizer)
            if is_import_reference(name)
        ]

        def compute_outputs(variables: Variables, _images: jax.Array) -> Any:
            return self._call_custom_code(self.init_state(variables))

        return identify_parametric(compute_outputs, self.model, digest, roots)

    def _call_custom_code(self, state: TrainState) -> Any:
        """Returns the outputs of the network and the optimizer, which a user can define."""
        images = jnp.zeros((2, *self.model.image_shape))
        params = state.variables["params"]
        logits = self.model.apply(state.variables, images, train=True, key=self.key)
        return logits, self.make_optimizer().update(params, state.optimizer, params)


class SurrogateExamples(NamedTuple):
    """NHWC images, a transform's parameters for each, and the transform's outputs."""

    images: jax.Array
    parameters: Parameters
    targets: jax.Array


@dataclasses.dataclass(frozen=True)
class SurrogateTrainer(Trainer):
    """Minimises the mean squared error between a surrogate network and one transform.

    Attributes:
        architecture: The network to train.
        transform: The transform to approximate.
        backend: The `Barrage.backend` that selects the transform's implementation.
    """

    architecture: SurrogateArchitecture
    transform: Transform
    backend: str

    @property
    def _chain_spec(self) -> ChainSpec:
        return ChainSpec(
            (self.transform,), self.backend, has_identity_gradient=True, tile_size=None
        )

    def init_variables(self, key: jax.Array) -> Variables:
        return self.architecture.init(key, self._sample_parameter_vectors())

    def _sample_parameter_vectors(self) -> jax.Array:
        return sample_parameter_vectors(self.transform, self.architecture.image_shape)

    def make_examples(
        self, key: jax.Array, variables: Variables, batch: Batch
    ) -> SurrogateExamples:
        images = jnp.asarray(batch.images)
        keys = batch.derive_keys(key, RngStream.TRAIN)
        parameters = jax.vmap(lambda key: self.transform.parameters(key, images.shape[1:]))(keys)
        chains = Chains(jnp.zeros((len(images), 1), jnp.int32), keys[:, None])
        targets = run_chains(self._chain_spec, {}, chains, images)
        return SurrogateExamples(images, parameters, targets)

    def compute_metrics(
        self, key: jax.Array, variables: Variables, examples: SurrogateExamples
    ) -> tuple[Metrics, Variables]:
        images, parameters, targets = examples
        outputs, statistics = self.architecture.apply(variables, images, parameters, train=True)
        return {"loss": jnp.square(outputs - targets).mean()}, statistics

    def compute_held_out_errors(self, surrogate: Surrogate, held_out: Dataset) -> SurrogateErrors:
        """Returns the root mean square errors on up to 1,000 of `held_out`, in pixel units.

        The keys are "surrogate", "identity" for the untransformed images, and the count "images".
        """
        data = held_out[:_MAX_VALIDATION_IMAGES].load_into_memory()

        @jax.jit
        def compute_squared_errors(surrogate: Surrogate, batch: Batch) -> jax.Array:
            images, parameters, targets = self.make_examples(self.key, {}, batch)
            outputs = jnp.stack([jax.vmap(surrogate)(images, parameters), images], axis=1)
            return jnp.square(outputs - targets[:, None]).mean((2, 3, 4))

        def evaluate_batch(indices: np.ndarray) -> jax.Array:
            subset = data[indices]
            epochs = np.zeros_like(subset.ids)
            batch = Batch(convert_to_float(subset.images), subset.labels, subset.ids, epochs)
            return compute_squared_errors(surrogate, batch)

        squared_errors = map_in_batches(evaluate_batch, self.batch_size, np.arange(len(data)))
        surrogate_error, identity_error = np.sqrt(squared_errors.mean(0, dtype=float)).tolist()
        return {"images": len(data), "surrogate": surrogate_error, "identity": identity_error}

    def encode_settings(self) -> Json:
        architecture = self.architecture
        settings = schema.SURROGATE_TRAINING.encode(self) | {
            "architecture": schema.SURROGATE_ARCHITECTURE.encode(architecture),
            "hosted": self._chain_spec.hosted[0],
            "numbers": jax.eval_shape(self._sample_parameter_vectors).shape[1],
        }
        if self.transform not in get_builtin_transforms(architecture.scale_filters):
            identity = identify_transform(self.transform, architecture.image_shape)
            settings["transform"] = {"code": identity}
        return settings
