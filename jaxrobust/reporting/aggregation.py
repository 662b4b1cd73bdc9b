"""Groups the measurements that differ only in their seeds, and averages them."""

import collections
import dataclasses
import json
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from jaxrobust.reporting.measurements import Measurement
from jaxrobust.runs.directory import flatten_fields
from jaxrobust.runs.schema import Json
from jaxrobust.sampling.statistics import compute_accuracy_interval

_MAX_DISTINGUISHING_SETTINGS = 3
_MAX_SHORT_VALUE_LENGTH = 12  # In characters.
_MAX_SHOWN_VALUE_LENGTH = 60
_SELF_DESCRIBING_SETTINGS = ("threat", "attacks")  # Their values are shown without their names.


class AccuracyEstimate(NamedTuple):
    """A mean over images and seeds. All values are in percent.

    Attributes:
        mean: The mean.
        low: The lower end of its 95% interval, which accounts for the choice of images only.
        high: The upper end.
        seed_std: The sample standard deviation of the seeds' means, or None for one seed.
    """

    mean: float
    low: float
    high: float
    seed_std: float | None

    @classmethod
    def from_outcomes(cls, outcomes: ArrayLike) -> Self:
        """Takes outcomes in [0, 1] of shape (seeds, images).

        All seeds score the same images, so more seeds do not narrow the interval.
        """
        values = np.array(outcomes, float)
        seed_count, image_count = values.shape
        low, high = compute_accuracy_interval(min(values.mean(0).sum(), image_count), image_count)
        seed_std = float(100 * values.mean(1).std(ddof=1)) if seed_count > 1 else None
        return cls(float(100 * values.mean()), 100 * low, 100 * high, seed_std)


@dataclasses.dataclass(frozen=True, eq=False)
class MeasurementGroup:
    """Measurements of the same images that differ only in their seeds: one row of a table."""

    measurements: list[Measurement]

    @property
    def first(self) -> Measurement:
        """The measurement that represents the group's common settings."""
        return self.measurements[0]

    @property
    def notes(self) -> list[str]:
        """The distinct notes, preceded by bounds on the final result if rows are missing."""
        notes = list(dict.fromkeys(note for item in self.measurements for note in item.notes))
        if not (missing_count := self.first.missing_row_count):
            return notes
        row_count = len(self.first.rows)
        image_count = row_count + missing_count
        metric = next(iter(self.first.outcomes))
        lower_bound = self.estimate_accuracy(metric).mean * row_count / image_count
        upper_bound = lower_bound + 100 * missing_count / image_count
        return [
            f"Unfinished: {row_count:,} of {image_count:,} images, which are a biased sample. "
            f"The final {metric} result lies between {lower_bound:.1f} and {upper_bound:.1f}.",
            *notes,
        ]

    def estimate_accuracy(self, metric: str) -> AccuracyEstimate:
        """Returns the mean of `metric`, a key of the measurements' `outcomes`."""
        return AccuracyEstimate.from_outcomes([item.outcomes[metric] for item in self.measurements])


def group_measurements(measurements: Iterable[Measurement]) -> list[MeasurementGroup]:
    """Returns the groups in order of first occurrence. Copies of one run count as one seed."""
    groups = []
    for replicates in group_by(measurements, _make_group_key).values():
        copies = group_by(replicates, lambda item: (item.replicate_key, str(item.outcomes)))
        groups.append(MeasurementGroup([items[0] for items in copies.values()]))
    return groups


def group_by[Item, Key: Hashable](
    items: Iterable[Item], get_key: Callable[[Item], Key]
) -> dict[Key, list[Item]]:
    """Returns the items by key, in their original order."""
    groups = collections.defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return groups


def describe_differences(all_settings: Sequence[Json]) -> list[str]:
    """Returns, for each nested dict, "name=value, ..." of a few settings that distinguish it."""
    flat_settings = [dict(flatten_fields(settings)) for settings in all_settings]

    def has_long_value(name: str) -> bool:
        return any(len(str(flat.get(name))) > _MAX_SHORT_VALUE_LENGTH for flat in flat_settings)

    def count_distinct(names: list[str]) -> int:
        return len({repr([flat.get(name) for name in names]) for flat in flat_settings})

    all_names = dict.fromkeys(name for flat in flat_settings for name in flat)
    selected: list[str] = []
    # Short values first: a step count is more informative than a hash or an attack's definition.
    for name in sorted(all_names, key=has_long_value):
        is_informative = count_distinct([*selected, name]) > count_distinct(selected)
        if is_informative and len(selected) < _MAX_DISTINGUISHING_SETTINGS:
            selected.append(name)
    return [
        ", ".join(
            _format_setting(name, flat[name]) for name in selected if flat.get(name) is not None
        )
        for flat in flat_settings
    ]


def _make_group_key(measurement: Measurement) -> str:
    # A missing setting and a setting of None are equivalent.
    settings = {
        name: value for name, value in flatten_fields(measurement.settings) if value is not None
    }
    image_ids = [row["id"] for row in measurement.rows]
    key = [measurement.stage, measurement.display_settings, settings]
    return json.dumps([*key, measurement.missing_row_count, image_ids], sort_keys=True)


def _format_setting(name: str, value: object) -> str:
    text = str(value)[:_MAX_SHOWN_VALUE_LENGTH]
    return text if name in _SELF_DESCRIBING_SETTINGS else f"{name}={text}"
