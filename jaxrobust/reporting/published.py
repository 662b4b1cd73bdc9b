"""The papers' results, for runs whose threat and image size match a paper's experiment."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jaxrobust.runs.directory import list_differences
from jaxrobust.runs.encoding import encode_threat
from jaxrobust.runs.rows import ImageRow
from jaxrobust.runs.schema import Json, Record
from jaxrobust.threats.threat import Threat

# By the prefix of an experiment's name, in pixels.
_IMAGE_SIZES = {"mnist": 28, "cifar10": 32, "imagenet": 224, "bart": 224}
# TSS certifies 500 test images: every 20th of these two data sets, and every 100th of ImageNet.
_TSS_IMAGE_COUNT = 500
_TSS_DATA_FINGERPRINTS = {"mnist": "9d4a67aaac877787", "cifar10": "87d04b25cae78bb2"}
# BaRT's Table 1: top-1 and top-5 accuracy in percent, by k.
_BART_CLEAN_ACCURACIES: dict[int, tuple[float, float]] = {0: (65, 85)}
_BART_ATTACKED_ACCURACIES: dict[int, tuple[float, float]] = {5: (16, 51), 10: (36, 57.1)}
_BART_ATTACK_BUDGET = ("linf", 16 / 255)


class TssExperiment(NamedTuple):
    """One row of TSS's table: its threat, and its certified accuracy in percent."""

    threat: Threat
    accuracy: float


# Returns the TSS experiment with a name such as "mnist_rotation", or None if there is none.
type TssLookup = Callable[[str], TssExperiment | None]


class PublishedResult(NamedTuple):
    """A paper's result for one measurement. The default means that there is none.

    Attributes:
        percentages: The accuracies, by metric.
        source: A sentence that names the paper and the experiment.
        has_same_images: Whether the run is known to have scored the paper's test images.
    """

    percentages: Mapping[str, float] = {}
    source: str = ""
    has_same_images: bool = False


def find_published_result(
    stage: str,
    record: Record,
    settings: Json,
    rows: Sequence[ImageRow],
    find_tss_experiment: TssLookup | None,
) -> PublishedResult:
    """Returns the result of the experiment that the run names as its published counterpart.

    Args:
        stage: The stage that stored `record` and `rows`.
        record: The stage's record.
        settings: The measurement's stored settings, updated with its display settings.
        rows: The measurement's rows.
        find_tss_experiment: Without it, no result of TSS is returned.
    """
    name = record["config"].get("published", "")
    image_size = _IMAGE_SIZES.get(name.partition("_")[0])
    if record["about"].get("image_shape", [])[:2] != [image_size, image_size]:
        return PublishedResult()
    if stage == "certify" and find_tss_experiment and (experiment := find_tss_experiment(name)):
        return _get_tss_result(name, experiment, record, rows)
    if name == "bart" and stage in ("evaluate", "attack") and record["about"]["kind"] != "attacked":
        return _get_bart_result(stage, settings)
    return PublishedResult()


def _get_tss_result(
    name: str, experiment: TssExperiment, record: Record, rows: Sequence[ImageRow]
) -> PublishedResult:
    if list_differences(encode_threat(experiment.threat), record["settings"]["threat"]):
        return PublishedResult()
    has_same_images = _has_tss_images(name.partition("_")[0], record, rows)
    qualifier = "" if has_same_images else ", on other images than these"
    source = f"Published by TSS for {name}{qualifier}."
    return PublishedResult({"certified": experiment.accuracy}, source, has_same_images)


def _has_tss_images(dataset_name: str, record: Record, rows: Sequence[ImageRow]) -> bool:
    about = record["about"]
    if dataset_name != "imagenet":
        is_same_data = about["source"] == _TSS_DATA_FINGERPRINTS[dataset_name]
        return is_same_data and len(rows) == _TSS_IMAGE_COUNT
    # The validation set has 50 images per class, so every 100th is from every second class.
    expected = [(100 * index, 2 * index) for index in range(_TSS_IMAGE_COUNT)]
    actual = [(row["id"], row["true_label"]) for row in rows]
    return actual == expected and about["kind"] == "folders"


def _get_bart_result(stage: str, settings: Json) -> PublishedResult:
    if settings["defense"] != "barrage" or settings["samples"] != 1:
        return PublishedResult()
    source = "Published by BaRT for ImageNet's validation set"
    accuracies = _BART_CLEAN_ACCURACIES
    if stage == "attack":
        is_same_budget = (settings["norm"], settings["budget"]) == _BART_ATTACK_BUDGET
        accuracies = _BART_ATTACKED_ACCURACIES if is_same_budget else {}
        source += ", under the paper's attack"
    percentages = zip(("top-1", "top-5"), accuracies.get(settings["k"], ()), strict=False)
    return PublishedResult(dict(percentages), f"{source}.")
