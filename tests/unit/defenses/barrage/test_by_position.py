"""The tile sizes of routing by position."""

import numpy as np

from jaxrobust import Barrage
from jaxrobust.defenses.barrage.by_position import choose_tile_sizes
from jaxrobust.defenses.barrage.stages import ChainSpec


def test_choose_tile_sizes_bounds_overflow_and_padding_on_accelerator(rng):
    transforms = Barrage().members()
    groups = [transform.group for transform in transforms]
    probabilities = [1 / 10 / groups.count(group) for group in groups]
    image_counts = rng.multinomial(512, probabilities, size=400)
    tile_sizes = choose_tile_sizes(ChainSpec(transforms, "host", False, None, is_batched=True), 512)
    assert np.mean(image_counts <= np.array(tile_sizes)) > 0.88
    assert sum(tile_sizes) < 1.4 * 512
