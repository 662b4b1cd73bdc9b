"""Estimators of the gradient of a loss through a random defense."""

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrobust.attacks.constraints import normalize_l2
from jaxrobust.attacks.losses import Loss, LossTerms
from jaxrobust.attacks.straight_through import with_straight_through
from jaxrobust.attacks.task import AttackStream, Task, Victim
from jaxrobust.defenses.bpda import bpda
from jaxrobust.errors import InputError, check_choice
from jaxrobust.interfaces import Classifier, get_defense_properties
from jaxrobust.runtime.backend import get_profile
from jaxrobust.runtime.cpu_convolutions import with_fast_convolutions
from jaxrobust.sampling.gradient import SampleChunk, SampleChunks
from jaxrobust.validation import check_count, check_number

MAX_SAMPLES = 1_000_000

_PIXEL_AXES = (2, 3, 4)  # Of arrays with the leading axes (images, samples).
_AUTODIFF_ERROR_PATTERN = re.compile("jvp|differentia|lineariz|transpose rule", re.IGNORECASE)


class MissingGradientError(InputError):
    """JAX has no reverse-mode derivative for the model or the defense."""


@contextlib.contextmanager
def translate_autodiff_errors() -> Iterator[None]:
    """Raises MissingGradientError if JAX reports that a function has no reverse-mode gradient."""
    try:
        yield
    except (ValueError, NotImplementedError) as error:
        if isinstance(error, InputError) or not _AUTODIFF_ERROR_PATTERN.search(str(error)):
            raise
        raise MissingGradientError(
            f"JAX cannot differentiate the model or the defense: {str(error).split('. ')[0]}. Pass "
            "defense=jaxrobust.attacks.bpda(defense), attacks='square' or attacks='spsa', or use "
            "the default attacks."
        ) from error


class Estimate(NamedTuple):
    """The result of one step's samples for each image.

    Attributes:
        gradient: The gradient of the loss, NHWC. Entries that are not finite count as 0.
        loss: The value of the loss, with shape (images,), as have the next two.
        progress: The margin of the mean logits, which is positive if the attack succeeds.
        faults: The fraction of samples whose gradient was not finite.
    """

    gradient: jax.Array
    loss: jax.Array
    progress: jax.Array
    faults: jax.Array


class Estimator(Protocol):
    """A hashable, pure function that evaluates `samples` samples of each image."""

    @property
    def samples(self) -> int: ...

    def __call__(
        self, victim: Victim, task: Task, loss: Loss, images: jax.Array, step: ArrayLike
    ) -> Estimate:
        """Returns the estimate at NHWC `images`. The index `step` selects the samples."""


class _Gradients(NamedTuple):
    """Finite gradients, and a float32 flag for each that had an entry replaced by 0."""

    values: jax.Array
    is_nonfinite: jax.Array


type _ForwardPass = Callable[[SampleChunk], tuple[LossTerms, Callable]]  # Terms and their pullback.
# Takes the mean terms and the results of a `_ForwardPass`.
type _BackwardPass = Callable[[LossTerms, LossTerms, Callable], _Gradients]


@dataclasses.dataclass(frozen=True)
class EoT:
    """Expectation over transformations: the gradient of the loss over `samples` new samples.

    A loss of the mean logits or softmax costs another forward pass only if an image's samples
    exceed one chunk on each device.

    Attributes:
        samples: The number of samples of the defense for each image and step.
        shared_chain: Whether an image's samples use the same chain of a `Barrage` at each step,
            with independent parameters. It has no effect on other defenses.
        gradient: "identity" replaces the defense's Jacobian by the identity, and "exact" overrides
            the gradient mode of a `Barrage`. "straight_through" gives every rounding in the model
            and the defense the derivative 1. None uses the gradient as it is.
        normalise: Whether each sample's gradient is scaled to L₂ norm 1 before the mean, so that a
            few large gradients cannot dominate it.
    """

    samples: int = 10
    _: dataclasses.KW_ONLY
    shared_chain: bool = False
    gradient: str | None = None
    normalise: bool = False

    def __post_init__(self) -> None:
        vars(self)["samples"] = check_count("samples", self.samples, high=MAX_SAMPLES)
        if self.gradient is not None:
            check_choice("gradient", self.gradient, ("exact", "identity", "straight_through"))

    @translate_autodiff_errors()
    @with_fast_convolutions
    def __call__(
        self, victim: Victim, task: Task, loss: Loss, images: jax.Array, step: ArrayLike
    ) -> Estimate:
        chunks = SampleChunks(images.shape, self.samples, victim.chunk_size, victim.axis_name)

        def compute_terms(chunk: SampleChunk, copies: jax.Array) -> LossTerms:
            defended = self._apply_defense(victim, task, step, chunk, copies)
            return _compute_loss_terms(victim.model, task, loss, defended)

        if self.gradient == "straight_through":
            compute_terms = with_straight_through(compute_terms)
        if not chunks.is_single_chunk:
            compute_terms = jax.jit(compute_terms)  # One trace serves every use.

        def copy_images(chunk: SampleChunk) -> jax.Array:
            return jnp.repeat(images[:, None], len(chunk.indices), 1)

        @chunks.cache_single_chunk
        def run_forward(chunk: SampleChunk) -> tuple[LossTerms, Callable]:
            return jax.vjp(functools.partial(compute_terms, chunk), copy_images(chunk))

        def run_backward(mean: LossTerms, terms: LossTerms, pull_back: Callable) -> _Gradients:
            cotangents = jax.vmap(lambda x, y: loss.slopes(x, y, task.targeted))(mean, task.labels)
            sample_cotangents = jax.tree.map(
                lambda x, y: jnp.broadcast_to(x[:, None], y.shape), cotangents, terms
            )
            gradients = _replace_nonfinite(pull_back(sample_cotangents)[0])
            if self.normalise:
                return gradients._replace(values=jax.vmap(normalize_l2)(gradients.values))
            return gradients

        def compute_gradients(chunk: SampleChunk) -> _Gradients:
            return run_backward(mean_terms, *run_forward(chunk))

        if chunks.is_single_chunk:
            mean_terms = chunks.compute_mean(lambda chunk: run_forward(chunk)[0])
            get_gradients = chunks.cache_single_chunk(compute_gradients)
            mean_gradients = chunks.compute_mean(get_gradients)
        else:
            term_shapes = chunks.get_mean_shapes(lambda x: compute_terms(x, copy_images(x)))
            merges_passes = get_profile().merges_eot_passes
            run_passes = _run_merged_passes if merges_passes else _run_separate_passes
            mean_gradients, mean_terms = run_passes(
                chunks, run_forward, run_backward, images, term_shapes, loss.is_separable
            )
            get_gradients = compute_gradients

        gradient = self._aggregate_gradients(chunks, get_gradients, mean_gradients.values)
        return _make_estimate(task, loss, mean_gradients._replace(values=gradient), mean_terms)

    def _aggregate_gradients(
        self,
        chunks: SampleChunks,
        get_gradients: Callable[[SampleChunk], _Gradients],
        mean_gradient: jax.Array,
    ) -> jax.Array:
        """Returns one gradient for each image."""
        return mean_gradient

    def _apply_defense(
        self, victim: Victim, task: Task, step: ArrayLike, chunk: SampleChunk, copies: jax.Array
    ) -> jax.Array:
        """Returns the defended `copies`, which have the leading axes (images, samples)."""
        if (defense := victim.defense) is None:
            return copies
        with_exact_gradient = get_defense_properties(defense).with_exact_gradient
        if self.gradient == "exact" and with_exact_gradient:
            defense = with_exact_gradient()
        share_chain = get_defense_properties(defense).share_chain if self.shared_chain else None

        def defend_batch(chain_key: Any, keys: jax.Array, batch: jax.Array) -> jax.Array:
            function = share_chain(chain_key) if share_chain else defense
            return (bpda(function) if self.gradient == "identity" else function)(keys, batch)

        keys = chunk.derive_keys(task.stream(AttackStream.DEFENSE, step))
        if share_chain:
            return jax.vmap(defend_batch)(task.stream(AttackStream.CHAIN, step), keys, copies)
        return _apply_flattened(lambda batch: defend_batch(None, keys.ravel(), batch), copies)


@dataclasses.dataclass(frozen=True)
class Medoid(EoT):
    """BaRT's medoid over transformations: the gradient of the sample that is nearest the mean.

    If an image's samples exceed one chunk on each device, every gradient is computed twice.
    """

    def _aggregate_gradients(
        self,
        chunks: SampleChunks,
        get_gradients: Callable[[SampleChunk], _Gradients],
        mean_gradient: jax.Array,
    ) -> jax.Array:
        scale = jnp.maximum(abs(mean_gradient).max((1, 2, 3), keepdims=True), 1e-37)[:, None]

        def compute_distances(chunk: SampleChunk) -> tuple[jax.Array, jax.Array]:
            gradients = get_gradients(chunk).values
            deviations = (gradients - mean_gradient[:, None]) / scale
            return jnp.square(deviations).sum(_PIXEL_AXES), gradients

        return chunks.select_min_cost(compute_distances)


@dataclasses.dataclass(frozen=True)
class SPSA:
    """Central differences of the mean loss along random ±1 directions (Uesato et al., ICML 2018).

    It needs no gradient. The directions are rows of a Hadamard matrix with random signs, so they
    are orthogonal. A loss's `average` has no effect on the differences.

    Attributes:
        samples: The number of directions. Each takes two forward passes, with the same sample of
            the defense.
        delta: The offset of each pixel in those passes, in pixel units.
    """

    samples: int = 32
    delta: float = 0.01

    def __post_init__(self) -> None:
        vars(self)["samples"] = check_count("samples", self.samples, high=MAX_SAMPLES)
        vars(self)["delta"] = check_number("delta", self.delta, 1e-6, 1)

    @with_fast_convolutions
    def __call__(
        self, victim: Victim, task: Task, loss: Loss, images: jax.Array, step: ArrayLike
    ) -> Estimate:
        image_shape = images.shape[1:]
        columns = jnp.arange(math.prod(image_shape)).reshape(image_shape)
        signs = jax.vmap(lambda key: jax.random.rademacher(key, image_shape, jnp.float32))(
            task.stream(AttackStream.DIRECTION, step)
        )

        def compute_differences(chunk: SampleChunk) -> tuple[_Gradients, LossTerms]:
            bit_counts = jax.lax.population_count(chunk.indices[:, None, None, None] & columns)
            directions = signs[:, None] * (1 - 2 * (bit_counts % 2))
            offsets = self.delta * jnp.concatenate([directions, -directions], 1)
            centres = images[:, None]  # Only an unclipped threat can move them outside [0, 1].
            probes = jnp.clip(centres + offsets, jnp.minimum(centres, 0), jnp.maximum(centres, 1))
            if (defense := victim.defense) is not None:
                keys = jnp.tile(chunk.derive_keys(task.stream(AttackStream.DEFENSE, step)), (1, 2))
                probes = _apply_flattened(lambda batch: defense(keys.ravel(), batch), probes)
            terms = _compute_loss_terms(victim.model, task, loss, probes)
            plus_loss, minus_loss = jnp.split(terms.loss, 2, axis=1)
            derivatives = ((plus_loss - minus_loss) / (2 * self.delta))[..., None, None, None]
            pair_means = jax.tree.map(lambda x: sum(jnp.split(x, 2, 1)) / 2, terms)
            return _replace_nonfinite(derivatives * directions), pair_means

        chunks = SampleChunks(images.shape, self.samples, victim.chunk_size, victim.axis_name)
        return _make_estimate(task, loss, *chunks.compute_mean(compute_differences))


def _run_separate_passes(
    chunks: SampleChunks,
    run_forward: _ForwardPass,
    run_backward: _BackwardPass,
    images: jax.Array,
    term_shapes: LossTerms,
    is_separable: jax.Array,
) -> tuple[_Gradients, LossTerms]:
    """Returns the mean gradients and the mean terms over several chunks.

    A first pass computes the mean terms that the second needs. A separable loss has the same
    gradient at any mean, so it skips the first.
    """
    mean_terms = jax.lax.cond(
        is_separable,
        lambda: jax.tree.map(jnp.zeros_like, term_shapes),
        lambda: chunks.compute_mean(lambda chunk: run_forward(chunk)[0]),
    )

    def process_chunk(chunk: SampleChunk) -> tuple[_Gradients, LossTerms]:
        terms, pull_back = run_forward(chunk)
        return run_backward(mean_terms, terms, pull_back), terms

    return chunks.compute_mean(process_chunk)


def _run_merged_passes(
    chunks: SampleChunks,
    run_forward: _ForwardPass,
    run_backward: _BackwardPass,
    images: jax.Array,
    term_shapes: LossTerms,
    is_separable: jax.Array,
) -> tuple[_Gradients, LossTerms]:
    """As `_run_separate_passes`, in one loop, since XLA compiles each call site separately."""

    def make_zero_gradients(*batch_shape: int) -> _Gradients:
        return _Gradients(
            jnp.zeros_like(images, shape=(*batch_shape, *images.shape[1:])),
            jnp.zeros_like(images, jnp.float32, shape=batch_shape),
        )

    def run_pass(
        pass_index: jax.Array, previous_means: tuple[_Gradients, LossTerms]
    ) -> tuple[_Gradients, LossTerms]:
        def process_chunk(chunk: SampleChunk) -> tuple[_Gradients, LossTerms]:
            terms, pull_back = run_forward(chunk)
            gradients = jax.lax.cond(
                pass_index == 1,
                lambda: run_backward(previous_means[1], terms, pull_back),
                lambda: make_zero_gradients(*terms.loss.shape),
            )
            return gradients, terms

        return chunks.compute_mean(process_chunk)

    initial_means = make_zero_gradients(len(images)), jax.tree.map(jnp.zeros_like, term_shapes)
    return jax.lax.fori_loop(is_separable.astype(int), 2, run_pass, initial_means)


def _apply_flattened(function: Callable[[jax.Array], jax.Array], copies: jax.Array) -> jax.Array:
    """Calls a function of a batch on an array with the leading axes (images, samples)."""
    result = function(copies.reshape(-1, *copies.shape[2:]))
    return result.reshape(*copies.shape[:2], *result.shape[1:])


def _compute_loss_terms(model: Classifier, task: Task, loss: Loss, copies: jax.Array) -> LossTerms:
    compute_image_terms = jax.vmap(
        lambda logits, label: loss.terms(logits, label, task.targeted), (0, None)
    )
    return jax.vmap(compute_image_terms)(_apply_flattened(model, copies), task.labels)


def _replace_nonfinite(gradients: jax.Array) -> _Gradients:
    is_finite = jnp.isfinite(gradients)
    is_nonfinite = (~is_finite.all(_PIXEL_AXES)).astype(jnp.float32)
    return _Gradients(jnp.where(is_finite, gradients, 0), is_nonfinite)


def _make_estimate(
    task: Task, loss: Loss, mean_gradients: _Gradients, mean_terms: LossTerms
) -> Estimate:
    progress = task.compute_progress(mean_terms.logits)
    value = jax.vmap(lambda x, y: loss.value(x, y, task.targeted))(mean_terms, task.labels)
    return Estimate(mean_gradients.values, value, progress, mean_gradients.is_nonfinite)
