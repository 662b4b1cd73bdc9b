"""Square Attack (Andriushchenko, Croce, Flammarion and Hein, ECCV 2020), for L∞ and L₂."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrobust.attacks.base import MAX_STEPS, Info, State, advance_state, make_initial_state
from jaxrobust.attacks.task import AttackStream, Task, Victim
from jaxrobust.runtime.cpu_convolutions import with_fast_convolutions
from jaxrobust.validation import check_count, check_number

# The fractions of the steps after which the window's area is halved.
_HALVING_FRACTIONS = np.float32([10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000]) / 10_000
_MIN_WINDOW_SIZES = {"linf": 1, "l2": 3}  # In pixels. The L₂ pattern needs room for two signs.
_TILES_PER_AXIS = 5  # Of the first L₂ perturbation.


@dataclasses.dataclass(frozen=True)
class Square:
    """A random search that changes a square window, and keeps the change if the margin rises.

    It needs no gradient. Each step is one query, with one sample of the defense, which suits only
    a deterministic defense.

    Attributes:
        steps: The number of queries.
        initial_area: The fraction of the pixels in the first windows: the paper's p.
    """

    steps: int = 5000
    initial_area: float = 0.8
    samples = 1

    def __post_init__(self) -> None:
        vars(self)["steps"] = check_count("steps", self.steps, high=MAX_STEPS)
        vars(self)["initial_area"] = check_number("initial_area", self.initial_area, 1e-6, 1)

    def init(self, task: Task) -> State:
        """Returns the state at vertical stripes under L∞, and at a grid of patterns under L₂."""
        ball = task.ball
        sample_start = _sample_stripes if ball.norm == "linf" else _sample_tiles
        starts = jax.vmap(lambda key: sample_start(key, ball.centres.shape[1:]))(
            task.stream(AttackStream.START)
        )
        images = ball.project(ball.centres + ball.radius * ball.direction(starts))
        return make_initial_state(images, self.steps)

    @with_fast_convolutions
    def step(self, victim: Victim, task: Task, state: State) -> tuple[State, Info]:
        """Queries `state.images`, and proposes a change to the best point so far."""
        ball, step = task.ball, state.clock.step
        logits = victim.compute_logits(task.stream(AttackStream.DEFENSE, step), state.images)
        progress = task.compute_progress(logits.astype(jnp.float32))
        state = advance_state(state, state.images, progress=progress)

        propose = _propose_linf if ball.norm == "linf" else _propose_l2
        size = self._compute_window_size(step, ball.centres.shape[1:], ball.norm)
        proposals = jax.vmap(propose, (0, 0, 0, None, None))(
            task.stream(AttackStream.DIRECTION, step), ball.centres, state.best, ball.radius, size
        )
        images = jnp.where(step == self.steps - 1, state.best, ball.project(proposals))
        return state._replace(images=images), Info(state.progress)

    def _compute_window_size(self, step: jax.Array, shape: tuple[int, ...], norm: str) -> jax.Array:
        """Returns the width of the window at `step`, in pixels, for images of the HWC `shape`."""
        halving_count = (step > _HALVING_FRACTIONS * self.steps).sum()
        size = jnp.sqrt(self.initial_area * shape[0] * shape[1] * 0.5**halving_count)
        return jnp.maximum(jnp.round(size).astype(jnp.int32), _MIN_WINDOW_SIZES[norm])


def _sample_stripes(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.broadcast_to(jax.random.rademacher(key, shape[1:], jnp.float32), shape)


def _sample_tiles(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Returns a grid of L₂ patterns, with a sign for each tile and channel, of the HWC `shape`."""
    size = max(min(shape[:2]) // _TILES_PER_AXIS, _MIN_WINDOW_SIZES["l2"])
    tile_rows, rows = np.divmod(np.arange(shape[0])[:, None], size)
    tile_columns, columns = np.divmod(np.arange(shape[1]), size)
    grid_shape = (int(tile_rows.max()) + 1, int(tile_columns.max()) + 1)
    sign_key, transpose_key = jax.random.split(key)
    signs = jax.random.rademacher(sign_key, (*grid_shape, shape[2]), jnp.float32)
    is_transposed = jax.random.bernoulli(transpose_key, shape=grid_shape)[tile_rows, tile_columns]
    pattern = _make_pattern(rows, columns, size, is_transposed)
    return signs[tile_rows, tile_columns] * pattern[..., None]


def _propose_linf(
    key: jax.Array, centre: jax.Array, image: jax.Array, radius: ArrayLike, size: jax.Array
) -> jax.Array:
    """Returns the HWC `image` with each channel of a window set to `centre` ± `radius`."""
    window_key, sign_key = jax.random.split(key)
    *_, window = _sample_window(window_key, centre.shape, size)
    offsets = radius * jax.random.rademacher(sign_key, centre.shape[2:], jnp.float32)
    # Signs that the window already has would waste the query, so they are negated.
    differences = jnp.clip(centre + offsets, 0, 1) - image
    changes_image = (window & (abs(differences) > 1e-6)).any()
    return jnp.where(window, centre + jnp.where(changes_image, offsets, -offsets), image)


def _propose_l2(
    key: jax.Array, centre: jax.Array, image: jax.Array, radius: ArrayLike, size: jax.Array
) -> jax.Array:
    """Returns the HWC `image` with the budget of one window, and any unused, moved to another."""
    destination_key, source_key, sign_key, transpose_key = jax.random.split(key, 4)
    rows, columns, destination = _sample_window(destination_key, centre.shape, size)
    *_, source = _sample_window(source_key, centre.shape, size)
    pattern = _make_pattern(rows, columns, size, jax.random.bernoulli(transpose_key))[..., None]
    signs = jax.random.rademacher(sign_key, centre.shape[2:], jnp.float32)

    perturbation = image - centre
    unused_budget = jnp.maximum(radius**2 - jnp.square(perturbation).sum(), 0) / centre.shape[2]
    released_budget = jnp.square(jnp.where(destination | source, perturbation, 0)).sum((0, 1))
    direction = _normalize_channels(
        signs * _normalize_channels(jnp.where(destination, pattern, 0))
        + _normalize_channels(jnp.where(destination, perturbation, 0))
    )
    update = direction * jnp.sqrt(released_budget + unused_budget)
    return centre + jnp.where(destination, update, jnp.where(source, 0, perturbation))


def _sample_window(
    key: jax.Array, shape: tuple[int, ...], size: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns row and column indices relative to a uniform window, and its (H, W, 1) mask."""
    position_counts = jnp.maximum(jnp.array(shape[:2]) - size, 0) + 1
    top, left = jax.random.randint(key, (2,), 0, position_counts, jnp.int32)
    rows = jnp.arange(shape[0])[:, None] - top
    columns = jnp.arange(shape[1]) - left
    window = (rows >= 0) & (rows < size) & (columns >= 0) & (columns < size)
    return rows, columns, window[..., None]


def _make_pattern(
    rows: ArrayLike, columns: ArrayLike, size: int | jax.Array, is_transposed: jax.Array
) -> jax.Array:
    """Returns the paper's η at indices within a window: two adjacent peaks of opposite sign.

    A pixel at the L∞ distance d from its peak has the sum of 1 / k² over d < k ≤ size // 2 + 1.
    """
    rows, columns = jnp.where(is_transposed, columns, rows), jnp.where(is_transposed, rows, columns)
    half_size = size // 2
    is_first_half = columns < half_size
    peak_columns = jnp.where(is_first_half, half_size // 2, half_size + (size - half_size) // 2)
    distances = jnp.maximum(abs(rows - half_size), abs(columns - peak_columns))
    partial_sums = jnp.float32(np.cumsum([0, *np.arange(1.0, max(rows.shape) + 3) ** -2]))
    heights = partial_sums.take(half_size + 1, mode="clip") - partial_sums.take(
        distances, mode="clip"
    )
    return jnp.where(is_first_half, heights, -heights)


def _normalize_channels(values: jax.Array) -> jax.Array:
    return values / jnp.maximum(jnp.sqrt(jnp.square(values).sum((0, 1))), 1e-12)
