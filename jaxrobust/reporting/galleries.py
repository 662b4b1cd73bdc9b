"""Image grids: adversarial examples, and transformed images above their certified intervals."""

import math
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

from jaxrobust.data import Dataset
from jaxrobust.data.loading import apply_preprocessing
from jaxrobust.errors import InputError
from jaxrobust.reporting.aggregation import MeasurementGroup
from jaxrobust.reporting.curves import get_certified_threat
from jaxrobust.reporting.measurements import Measurement
from jaxrobust.runs.adversarial_images import load_adversarial_image
from jaxrobust.runs.digests import merge_image_digests
from jaxrobust.runs.encoding import decode_preprocessing
from jaxrobust.runs.image_digests import hash_images
from jaxrobust.runs.rows import AttackRow, CertifyRow
from jaxrobust.runs.schema import Record
from jaxrobust.tables import escape_control_characters
from jaxrobust.threats.application import apply_threat
from jaxrobust.threats.threat import Threat
from jaxrobust.validation import convert_to_float

_MAX_GALLERIES_PER_STAGE = 12
_EXAMPLE_COUNT = 6
_RANGE_ROW_COUNT = 8
_RANGE_COLUMN_COUNT = 9
_MIN_FAILURE_ROWS = 3
_MAX_CLASS_NAME_LENGTH = 16
_CORRECT_COLOR = "#0072b2"
_INCORRECT_COLOR = "#d55e00"
_UNCERTIFIED_COLOR = "#cccccc"


def save_report_galleries(
    groups: Sequence[MeasurementGroup],
    directory: Path,
    load_test_data: Callable[[Record], Dataset],
    warnings: list[str],
) -> list[str]:
    """Saves a gallery for the first seed of the first groups of "attack" and "certify".

    Args:
        groups: All groups of the report. A gallery is numbered by its group's row in its table.
        directory: The report's directory.
        load_test_data: Returns the test images that a record's stored config selects, without
            its limit. It raises InputError or OSError if they cannot be read.
        warnings: Receives a sentence for each gallery that is omitted or incomplete.

    Returns:
        The names of the PNG files.
    """
    datasets: dict[tuple[str, str], Dataset | None] = {}

    def get_clean_data(measurement: Measurement) -> Dataset | None:
        if (key := (measurement.run_name, measurement.stage)) not in datasets:
            datasets[key] = _load_clean_data(measurement, load_test_data, warnings)
        return datasets[key]

    file_names = []
    attack_groups = [group for group in groups if group.first.stage == "attack"]
    for number, group in enumerate(attack_groups[:_MAX_GALLERIES_PER_STAGE], 1):
        data = get_clean_data(group.first)
        if examples := _load_examples(group.first, warnings):
            file_names.append(f"examples_{number}.png")
            _plot_examples(group.first, examples, data, directory / file_names[-1])
    certify_groups = [group for group in groups if group.first.stage == "certify"]
    geometric_groups = [
        (number, group, threat)
        for number, group in enumerate(certify_groups, 1)
        if (threat := get_certified_threat(group)).rotation or threat.scaling
    ]
    for number, group, threat in geometric_groups[:_MAX_GALLERIES_PER_STAGE]:
        if data := get_clean_data(group.first):
            file_names.append(f"ranges_{number}.png")
            path = directory / file_names[-1]
            class_names = _get_class_names(group.first)
            title = _format_title(group.first)
            plot_certified_ranges(data, group.first.rows, threat, path, class_names, title)
    return file_names


def plot_certified_ranges(
    data: Dataset,
    rows: Sequence[CertifyRow],
    threat: Threat,
    path: Path,
    class_names: Sequence[str] | None = None,
    title: str = "",
) -> None:
    """Saves a grid of images across the threat's range, each above its certified interval.

    Args:
        data: The clean images of `rows`.
        rows: Up to 8 are shown: 3 that are not certified correct if there are as many, and more
            of those if fewer than 5 are certified correct.
        threat: It must have a rotation or a scaling.
        path: The image file to write.
        class_names: By label. Without them, labels are shown as numbers.
        title: Plain text above the figure.
    """
    failures = [row for row in rows if not row["certified_correct"]]
    successes = [row for row in rows if row["certified_correct"]]
    success_count = _RANGE_ROW_COUNT - min(len(failures), _MIN_FAILURE_ROWS)
    shown_rows = (successes[:success_count] + failures)[:_RANGE_ROW_COUNT]
    component = "rotation" if threat.rotation else "scaling"
    values = np.linspace(*threat.range(component), _RANGE_COLUMN_COUNT)
    if component == "scaling":
        values += 1  # From a change to a factor.
    half_width = 0.45 * (values[1] - values[0])

    figure = Figure(figsize=(8.5, 0.9 + 0.85 * len(shown_rows)), layout="constrained")
    axes = figure.subplots()
    for index, row in enumerate(shown_rows):
        image = jnp.asarray(convert_to_float(data.get_image(row["id"])))
        for value in values:
            transformed = np.asarray(apply_threat(image, {component: value})).clip(0, 1)
            extent = (value - half_width, value + half_width, index + 0.3, index - 0.5)
            axes.imshow(transformed, "gray_r", vmin=0, vmax=1, extent=extent, aspect="auto")
        bars = [(values[[0, -1]].tolist(), _UNCERTIFIED_COLOR)]
        if row["interval"]:
            is_correct = row["label"] == row["true_label"]
            bars.append((row["interval"], _CORRECT_COLOR if is_correct else _INCORRECT_COLOR))
        for interval, color in bars:
            axes.plot(interval, [index + 0.36] * 2, color=color, lw=4, solid_capstyle="butt")
    axes.set(
        xlim=(values[0] - half_width, values[-1] + half_width),
        ylim=(len(shown_rows) - 0.5, -0.5),
        xlabel="Rotation in degrees" if component == "rotation" else "Zoom factor",
    )
    axes.set_xticks(values)
    captions = [_format_certificate(row, class_names) for row in shown_rows]
    axes.set_yticks(range(len(shown_rows)), captions, parse_math=False)
    axes.set_title("The coloured bar marks where the smoothed prediction is certified")
    axes.tick_params(left=False)
    axes.spines[["left", "right", "top"]].set_visible(False)
    if title:
        figure.suptitle(title, parse_math=False, size="small")
    figure.savefig(path, dpi=100)


def _load_clean_data(
    measurement: Measurement, load_test_data: Callable[[Record], Dataset], warnings: list[str]
) -> Dataset | None:
    """Returns the images that the measurement scored, or None if they are missing or changed."""
    record = measurement.record
    try:
        data = load_test_data(record)
        if _matches_record(data, record):
            return apply_preprocessing(data, decode_preprocessing(record["about"]))
    except InputError, OSError:
        pass
    warnings.append(
        f"The galleries of {measurement.stage} in {measurement.run_name} lack the clean images, "
        f"because {record['config']['data']['test']} is missing or has changed."
    )
    return None


def _matches_record(data: Dataset, record: Record) -> bool:
    stored_fingerprint = record["about"].get("source", record["settings"]["data"]["contents"])
    if data.compute_fingerprint() != stored_fingerprint:
        return False
    if not (stored_digests := record.get("images")):
        return True
    current_digests = hash_images(data[np.isin(data.ids, list(map(int, stored_digests)))])
    return merge_image_digests(stored_digests, current_digests) == stored_digests


def _load_examples(
    measurement: Measurement, warnings: list[str]
) -> list[tuple[AttackRow, np.ndarray]]:
    """Returns evenly spaced rows with their attacked images, misclassified or not."""
    stride = max(len(measurement.rows) // _EXAMPLE_COUNT, 1)
    rows = measurement.rows[::stride][:_EXAMPLE_COUNT]
    try:
        return [(row, load_adversarial_image(measurement.directory, row)) for row in rows]
    except (InputError, OSError) as error:
        warnings.append(f"The examples of {measurement.directory} are not plotted: {error}")
        return []


def _plot_examples(
    measurement: Measurement,
    examples: Sequence[tuple[AttackRow, np.ndarray]],
    clean_data: Dataset | None,
    path: Path,
) -> None:
    class_names = _get_class_names(measurement)
    row_labels = ["attacked", "clean", "difference, rescaled"] if clean_data else ["attacked"]
    figure_size = (0.5 + 2 * max(len(examples), 3), 0.9 + 2 * len(row_labels))
    figure = Figure(figsize=figure_size, layout="constrained")
    grid = figure.subplots(len(row_labels), len(examples), squeeze=False)
    for (row, attacked_image), column in zip(examples, grid.T, strict=True):
        images = [attacked_image]
        if clean_data:
            clean_image = convert_to_float(clean_data.get_image(row["id"]))
            difference = attacked_image - clean_image
            images += [clean_image, 0.5 + 0.5 * difference / max(abs(difference).max(), 1e-9)]
        for axes, image in zip(column, images, strict=True):
            axes.imshow(image.clip(0, 1), "gray", vmin=0, vmax=1)
            axes.set(xticks=[], yticks=[])
        class_name = _format_class(row["true_label"], class_names)
        title = f"image {row['id']}, {class_name}\n{row['top1']:.0%} of predictions correct"
        column[0].set_title(title, size="small", parse_math=False)
    for axes, row_label in zip(grid[:, 0], row_labels, strict=True):
        axes.set_ylabel(row_label)
    figure.suptitle(_format_title(measurement), parse_math=False, size="small")
    figure.savefig(path, dpi=110)


def _get_class_names(measurement: Measurement) -> Sequence[str] | None:
    return measurement.record["about"].get("class_names")


def _format_class(label: int, class_names: Sequence[str] | None) -> str:
    if not class_names:
        return f"class {label}"
    return escape_control_characters(class_names[label])[:_MAX_CLASS_NAME_LENGTH]


def _format_certificate(row: CertifyRow, class_names: Sequence[str] | None) -> str:
    """Returns the prediction and its interval, which is rounded inwards to two decimals."""
    true_class = f"(true: {_format_class(row['true_label'], class_names)})"
    if row["label"] is None or row["interval"] is None:
        return f"abstains\n{true_class}"
    prediction = _format_class(row["label"], class_names)
    if row["label"] != row["true_label"]:
        prediction += f" {true_class}"
    low, high = row["interval"]
    rounded_low = math.ceil(round(low * 100, 6)) / 100
    rounded_high = math.floor(round(high * 100, 6)) / 100
    return f"{prediction}\nfrom {rounded_low:g} to {rounded_high:g}"


def _format_title(measurement: Measurement) -> str:
    settings = [
        f"{name}: {value}"
        for name, value in measurement.display_settings.items()
        if value is not None
    ]
    title = escape_control_characters("; ".join([measurement.run_name, *settings]))
    return textwrap.fill(title, 110)
