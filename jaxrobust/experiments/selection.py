"""Selects the test images that a stage scores, and the preprocessing of their files.

A stage that has rows keeps the choices that its record states, so that it resumes on the same
images. A record that states none implies the first `data.limit` images and the default resize.
"""

from pathlib import Path
from typing import NamedTuple

from jaxrobust.data import Dataset, Preprocessing
from jaxrobust.data.loading import apply_preprocessing
from jaxrobust.data.ordering import is_ordered_by_class, select_stratified
from jaxrobust.experiments.config import ExperimentConfig
from jaxrobust.experiments.datasets import relabel_for_model, require_class_layout
from jaxrobust.experiments.loading import LoadedModel
from jaxrobust.runs.directory import has_output, read_record
from jaxrobust.runs.encoding import decode_preprocessing
from jaxrobust.runs.schema import Json


class ImageSelection[Data: Dataset](NamedTuple):
    """Test images with the model's labels and preprocessing.

    Attributes:
        all_images: The images that `data.first` and `data.every` select.
        limited_images: The subset of `all_images` within `data.limit`.
        about: The entries of the record's `about` that describe the selection.
        bias_warnings: How results on `limited_images` could mislead.
    """

    all_images: Data
    limited_images: Data
    about: Json
    bias_warnings: list[str]


def select_images[Data: Dataset](
    config: ExperimentConfig, workdir: Path, stage: str, data: Data, model: LoadedModel
) -> ImageSelection[Data]:
    """Prepares `data` for `model`, and applies `data.limit` without favouring any class.

    Args:
        config: The parsed config.
        workdir: The run directory.
        stage: The name of the stage, whose record takes precedence once it has rows.
        data: The images that `data.first` and `data.every` select.
        model: The model to score.
    """
    record = read_record(workdir, stage) if has_output(workdir, stage) else None
    stored_about = record["about"] if record else None
    if stored_about is None:
        if not set(data.class_names or ()) <= set(model.class_names or ()):
            require_class_layout(data)
        default_preprocessing = model.preprocessing
        is_stratified = is_ordered_by_class(data.labels)
    else:
        default_preprocessing = decode_preprocessing(stored_about)
        is_stratified = "stratified" in stored_about

    preprocessing = Preprocessing(
        config.data.crop_fraction or default_preprocessing.crop_fraction,
        config.data.interpolation or default_preprocessing.interpolation,
        default_preprocessing.squash and not config.data.crop_fraction,
    )
    preprocessed = apply_preprocessing(data, preprocessing)
    all_images = relabel_for_model(preprocessed, model.class_names, model.class_count)
    limit = min(config.data.limit or len(data), len(data))
    is_limited = limit < len(data)
    if is_stratified and is_limited:
        limited_images = all_images[select_stratified(data.labels, limit)]
    else:
        limited_images = all_images[:limit]

    about: Json = {
        "crop_fraction": preprocessing.crop_fraction,
        "interpolation": preprocessing.interpolation,
    }
    if preprocessing.squash:
        about["squash"] = True
    if is_stratified:
        previous_limit = stored_about["stratified"]["max_limit"] if stored_about else 0
        about["stratified"] = {
            "ids": limited_images.ids.tolist() if is_limited else None,
            "max_limit": max(limit, previous_limit),
        }
    bias_warnings = _list_bias_warnings(config, all_images, limit, is_stratified)
    return ImageSelection(all_images, limited_images, about, bias_warnings)


def _list_bias_warnings(
    config: ExperimentConfig, all_images: Dataset, limit: int, is_stratified: bool
) -> list[str]:
    """Returns a warning if scoring `limit` of `all_images` could mislead."""
    if all_images.kind == "tfds" and config.data.every > 1:
        return [
            f"TFDS shuffled these images, so data.every={config.data.every} selects an unbiased "
            "sample but not a paper's. The official files and class directories keep the papers' "
            "order."
        ]
    if not is_stratified and limit < len(all_images) and is_ordered_by_class(all_images.labels):
        return [
            f"This run began with the first data.limit={limit} images, which are ordered by "
            "class. A new --workdir samples all classes in proportion."
        ]
    return []
