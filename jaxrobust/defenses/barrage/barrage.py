"""BaRT's defense: an independent chain of random transforms for every image."""

import collections
import copy
import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrobust.defenses.barrage.chain import run_chains
from jaxrobust.defenses.barrage.registry import get_builtin_transforms
from jaxrobust.defenses.barrage.stages import Chains, ChainSpec, Surrogates
from jaxrobust.defenses.barrage.transform import Transform, fingerprint_transform
from jaxrobust.defenses.surrogate import Surrogate
from jaxrobust.errors import InputError, check_choice
from jaxrobust.interfaces import DefenseProperties, ImageShape
from jaxrobust.ops.gradients import is_in_range, straight_through
from jaxrobust.runtime.rng import make_per_image_keys, make_root_key
from jaxrobust.runtime.validated_pytrees import register_validated_dataclass
from jaxrobust.validation import check_count, check_layout, check_values, convert_to_float

_STATIC_FIELDS = ("without", "extra", "backend", "gradient", "scale_filters", "tile_size")


@register_validated_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Barrage:
    """The Barrage of Random Transforms (Raff, Sylvester, Forsyth and McLean, CVPR 2019).

    For each image it shuffles the groups of transforms, keeps the first k, and applies one random
    transform of each with random parameters, clipping to [0, 1] after each. It is a heuristic, with
    no guarantee. `k`, `surrogates` and `chain_key` are pytree leaves, so changing them does not
    recompile.

    Attributes:
        k: The length of a chain, or an inclusive range `(low, high)` to sample it from. There are
            10 groups, or 8 for grey images.
        without: The names of built-in transforms or groups to omit.
        extra: Custom `Transform`s. One can replace a built-in transform named in `without`.
        backend: "device" runs the JAX implementations. "host" runs Pillow and scikit-image for the
            transforms without a reliable gradient, as the paper did.
        gradient: "exact" differentiates the JAX implementations, "bpda" their surrogates, "combo"
            uses surrogates only for the transforms without a reliable gradient, and "identity"
            passes the gradient through unchanged. The forward values are the same in all four.
        surrogates: A result of `load_surrogates`.
        scale_filters: Whether the blur, the rank filters and non-local means scale with the image
            size as the other lengths do. If not, they keep their sizes for 224 px.
        tile_size: The number of images that a transform processes together. It affects only speed,
            memory and the last bits of the arithmetic. None chooses it for the device.
        chain_key: A PRNG key that selects one chain for all images, whose parameters remain
            independent. It is for attacks only; leave it None for training and scoring.
    """

    k: int | tuple[int, int] = 5
    _: dataclasses.KW_ONLY
    without: Sequence[str] = ()
    extra: Sequence[Transform] = ()
    backend: str = "device"
    gradient: str = "exact"
    surrogates: Surrogates = dataclasses.field(default_factory=dict, repr=False)
    scale_filters: bool = True
    tile_size: int | None = None
    chain_key: jax.Array | None = None

    def __post_init__(self) -> None:
        fields = vars(self)  # The dataclass is frozen.
        fields["without"] = tuple(sorted(_check_items("without", self.without, str)))
        fields["extra"] = _check_items("extra", self.extra, Transform)
        check_choice("Barrage's backend", self.backend, ("device", "host"))
        check_choice("Barrage's gradient", self.gradient, ("exact", "bpda", "combo", "identity"))
        if self.scale_filters not in (True, False):
            raise InputError(f"scale_filters must be True or False, got {self.scale_filters!r}.")
        if self.tile_size is not None:
            fields["tile_size"] = check_count("tile_size", self.tile_size)
        if self.chain_key is not None:
            fields["chain_key"] = make_root_key(self.chain_key)
        if not isinstance(self.surrogates, dict) or not all(
            isinstance(surrogate, Surrogate) for surrogate in self.surrogates.values()
        ):
            raise InputError("surrogates must be a result of jaxrobust.load_surrogates.")
        self._check_transform_names()
        fields["k"] = _check_chain_length(self.k)
        self._group_transform_indices(channels=3)
        self.surrogates_in_use(channels=1)  # Grey and colour images both need these.

    def __call__(self, keys: jax.Array, images: ArrayLike) -> jax.Array:
        """Returns each image after its chain of transforms, as float32 in [0, 1].

        Args:
            keys: One PRNG key for each image, or a single key to split.
            images: NHWC, as uint8 or as floats in [0, 1].
        """
        if not isinstance(images, jax.Array):
            images = np.asarray(images)
        check_layout(images.shape)
        check_values(images)
        image_shape = images.shape[1:]
        self.check_shape(image_shape)
        extra = tuple(
            fingerprint_transform(transform, image_shape)
            for transform in self.extra
            if transform in self.members(image_shape[2])
        )
        keys = make_per_image_keys(keys, len(images))
        return _apply_barrage(self._replace_unchecked(extra=extra), keys, images)

    @property
    def defense_properties(self) -> DefenseProperties:
        """What prediction and attack may assume about this barrage."""
        return DefenseProperties(
            aggregation_rule="mean",
            abstains=False,
            is_identity=not isinstance(self.k, jax.core.Tracer) and not np.any(self.k),
            requires_unit_range=True,
            preserves_shape=True,
            has_custom_code=bool(self.extra),
            is_slow_to_trace=True,
            check_for_scoring=self.check_for_scoring,
            list_alternative_gradients=self._list_alternative_gradients,
            share_chain=self.share_chain,
            with_exact_gradient=self.with_exact_gradient,
        )

    def check_shape(self, image_shape: ImageShape) -> None:
        """Raises InputError unless `k` and `surrogates` suit images of the HWC `image_shape`."""
        self._group_transform_indices(image_shape[2])
        self._select_surrogates(image_shape[2], image_shape)

    def check_for_scoring(self, images: np.ndarray) -> None:
        """Raises InputError unless a model can be scored on NHWC `images` with this barrage."""
        check_values(images)
        self.check_shape(images.shape[1:])
        if self.chain_key is not None:
            raise InputError(
                "defense.chain_key must be None in predict and attack. Pass the Barrage without "
                "share_chain()."
            )

    def share_chain(self, key: jax.Array) -> Self:
        """Returns a copy with `key` as its `chain_key`. This also works on traced values."""
        return self._replace_unchecked(chain_key=make_root_key(key))

    def with_exact_gradient(self) -> Self:
        """Returns a copy with gradient="exact". This also works on traced values."""
        return self._replace_unchecked(gradient="exact")

    def members(self, channels: int = 3) -> tuple[Transform, ...]:
        """Returns the transforms that a chain can hold, for images with `channels` channels."""
        transforms = [
            transform
            for transform in get_builtin_transforms(self.scale_filters)
            if transform.name not in self.without and transform.group not in self.without
        ]
        transforms += self.extra
        return tuple(x for x in transforms if channels == 3 or not x.needs_colour)

    def surrogates_in_use(self, channels: int = 3) -> Surrogates:
        """Returns the surrogates that `gradient` uses for images with `channels` channels."""
        return self._select_surrogates(channels, image_shape=None)

    def chains(self, keys: jax.Array, channels: int = 3) -> jax.Array:
        """Returns the chain that each key selects.

        Args:
            keys: One PRNG key for each image.
            channels: The images' channel count.

        Returns:
            Indices into `members(channels)`, padded with -1, with shape (images, groups).
        """
        groups = self._group_transform_indices(channels)
        group_sizes = jnp.array([len(group) for group in groups], jnp.int32)
        max_group_size = max(map(len, groups))
        index_table = jnp.array([np.resize(group, max_group_size) for group in groups], jnp.int32)
        min_length, max_length = jnp.broadcast_to(jnp.asarray(self.k, jnp.int32), 2)

        def sample_chain(key: jax.Array) -> jax.Array:
            key = jax.random.fold_in(key if self.chain_key is None else self.chain_key, 0)
            uniforms = jax.random.uniform(key, (3, len(groups)), jnp.float32)
            sort_keys, transform_uniforms, length_uniforms = uniforms
            length_count = max_length - min_length + 1
            length = min_length + (length_count * length_uniforms[0]).astype(jnp.int32)
            indices = jnp.arange(len(groups))
            selected = index_table[indices, (group_sizes * transform_uniforms).astype(jnp.int32)]
            return jnp.where(indices < length, selected[jnp.argsort(sort_keys)], -1)

        return jax.vmap(sample_chain)(keys)

    def partition_fields(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the pytree's traced fields and its static fields."""
        k = np.full(2, self.k, np.int32) if isinstance(self.k, int | tuple) else self.k
        traced_fields = {"k": k, "surrogates": self.surrogates, "chain_key": self.chain_key}
        return traced_fields, {name: getattr(self, name) for name in _STATIC_FIELDS}

    def _replace_unchecked(self, **changes: object) -> Self:
        """Returns `dataclasses.replace(self, **changes)` without the checks, which tracers fail."""
        barrage = copy.copy(self)
        vars(barrage).update(changes)
        return barrage

    def _list_alternative_gradients(self, image_shape: ImageShape) -> tuple[str, ...]:
        modes = []
        if self.gradient != "exact" and all(x.device for x in self.members(image_shape[2])):
            modes.append("exact")
        if self.gradient != "identity" and self.extra:  # A custom gradient may be unusable.
            modes.append("identity")
        return tuple(modes)

    def _group_transform_indices(self, channels: int) -> list[list[int]]:
        """Returns each group's indices into `members(channels)`, after checking `k`."""
        groups = collections.defaultdict(list)
        for index, transform in enumerate(self.members(channels)):
            groups[transform.group].append(index)
        max_length = 0 if isinstance(self.k, jax.core.Tracer) else np.max(self.k)
        if not groups or max_length > len(groups):
            prefix = f"k goes up to {max_length}, but the" if groups else "The"
            suffix = " for grey images" if channels == 1 else ""
            raise InputError(f"{prefix} barrage has {len(groups)} groups of transforms{suffix}.")
        return list(groups.values())

    def _check_transform_names(self) -> None:
        builtin_names = dict.fromkeys(
            name for x in get_builtin_transforms() for name in (x.name, x.group)
        )
        for name in self.without:
            check_choice("A name in without", name, builtin_names)
        for name, count in collections.Counter(x.name for x in self.members()).items():
            if count > 1:
                raise InputError(f"Two transforms are named {name}. Rename one, or omit one.")

    def _select_surrogates(self, channels: int, image_shape: ImageShape | None) -> Surrogates:
        """Returns the surrogates that `gradient` uses, by the name of the transform.

        Raises:
            InputError: If one is missing, or was trained for another `scale_filters` or, unless it
                is None, another `image_shape`.
        """
        names = [
            transform.name
            for transform in self.members(channels)
            if self.gradient == "bpda" or (self.gradient == "combo" and not transform.smooth)
        ]
        if missing_names := [name for name in names if name not in self.surrogates]:
            raise self._make_surrogate_error(
                f"gradient={self.gradient!r} needs surrogates that were not trained or not given: "
                f"{', '.join(missing_names)}.",
                missing_names,
            )
        for name in names:
            architecture = self.surrogates[name].architecture
            if image_shape not in (None, architecture.image_shape):
                mismatch = f"images of shape {architecture.image_shape}, not {image_shape}"
            elif architecture.scale_filters != self.scale_filters:
                mismatch = f"scale_filters={architecture.scale_filters}"
            else:
                continue
            message = f"The surrogate of {name} was trained for {mismatch}."
            raise self._make_surrogate_error(message, names)
        return {name: self.surrogates[name] for name in names}

    def _make_surrogate_error(self, message: str, names: list[str]) -> InputError:
        """Returns an error with `message` that says how to train the surrogates of `names`."""
        arguments = "config, workdir"
        if any(transform.name in names for transform in self.extra):
            arguments += ", extra=barrage.extra"
        return InputError(
            f"{message} Train surrogates for these images and scale_filters={self.scale_filters} "
            f"with jaxrobust.experiments.surrogates.train({arguments}), then pass "
            "surrogates=jaxrobust.load_surrogates(workdir).",
            parameter="surrogates",
        )


def _check_items[Item](name: str, value: Any, item_type: type[Item]) -> tuple[Item, ...]:
    """Returns a collection of `item_type`, or a single item, as a tuple."""
    items = tuple(value) if isinstance(value, list | tuple | set) else (value,)
    if not all(isinstance(item, item_type) for item in items):
        raise InputError(f"Barrage's {name} must hold {item_type.__name__}s, got {value!r}.")
    return items


def _check_chain_length(k: Any) -> int | tuple[int, int]:
    """Returns `k` as an int, or as a pair if it is a range of several lengths."""
    if np.shape(k) not in ((), (2,)):
        raise InputError(f"k must be a number or a pair (low, high), got {k!r}.")
    low, high = (check_count("k", length, 0) for length in np.broadcast_to(k, 2).tolist())
    if low > high:
        raise InputError(f"A range of k must be (low, high), got {k}.")
    return low if low == high else (low, high)


@jax.jit
def _apply_barrage(barrage: Barrage, keys: jax.Array, images: jax.Array) -> jax.Array:
    """Samples and runs each image's chain. An invalid traced input gives NaN for its image."""
    channels = images.shape[3]
    spec = ChainSpec(
        transforms=barrage.members(channels),
        backend=barrage.backend,
        has_identity_gradient=barrage.gradient == "identity",
        tile_size=barrage.tile_size,
    )
    transform_indices = barrage.chains(keys, channels)
    group_count = transform_indices.shape[1]
    positions = 1 + jnp.arange(group_count)  # `chains` folds in 0.
    parameter_keys = jax.vmap(jax.vmap(jax.random.fold_in, (None, 0)), (0, None))(keys, positions)
    surrogates = barrage._select_surrogates(channels, images.shape[1:])
    images = convert_to_float(images)
    is_pixel_valid = is_in_range(images)
    clipped = straight_through(jnp.where(is_pixel_valid, jnp.clip(images, 0, 1), 0), images)
    outputs = run_chains(spec, surrogates, Chains(transform_indices, parameter_keys), clipped)
    # A traced value cannot raise an error, so the output and its gradient become NaN instead.
    is_valid = is_pixel_valid.all((1, 2, 3), keepdims=True)
    is_valid &= jnp.max(jnp.asarray(barrage.k)) <= group_count
    return outputs * jnp.where(is_valid, jnp.float32(1), jnp.nan)
