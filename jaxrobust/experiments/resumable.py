"""The part that all scoring commands share: one stored row per test image, computed only once."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from jaxrobust.data.dataset import Dataset, LazyArray, Rows
from jaxrobust.errors import InputError
from jaxrobust.experiments.config import ExperimentConfig, parse_recorded_config
from jaxrobust.experiments.factories import make_smoothing
from jaxrobust.experiments.loading import load_evaluation_model
from jaxrobust.experiments.selection import select_images
from jaxrobust.runs.digests import RowDigests
from jaxrobust.runs.directory import (
    PathLike,
    has_output,
    list_differences,
    read_record,
    resolve_workdir,
)
from jaxrobust.runs.encoding import encode_defense
from jaxrobust.runs.image_digests import hash_images
from jaxrobust.runs.results import RowWriter, read_rows
from jaxrobust.runs.schema import Json, Record
from jaxrobust.runs.stages import Stage, open_stage
from jaxrobust.runtime import distributed
from jaxrobust.sampling.forward import ForwardExecutor
from jaxrobust.sampling.prediction import estimate_labels

_ACCURACY_CHECK_IMAGE_COUNT = 50
_MIN_ACCURACY_CHECK_IMAGE_COUNT = 10
_VALIDATION_BATCH_SIZE = 256


class ScoringRun[Data: Dataset]:
    """A model and its test images, for one stage of a run directory.

    Args:
        config: The parsed config. The model is `model.run`, or else the one trained in `workdir`.
        workdir: The run directory.
        stage_name: "evaluate", "certify", "attack" or "corruptions".
        data: The images that `data.first` and `data.every` select.

    Attributes:
        model: The classifier.
        data: The images to score: within `data.limit`, and with the model's labels.
    """

    def __init__(
        self, config: ExperimentConfig, workdir: PathLike, stage_name: str, data: Data
    ) -> None:
        self._config = config
        self._workdir = resolve_workdir(workdir)
        self._stage_name = stage_name
        self._source_data = data
        self._loaded_model = load_evaluation_model(config, self._workdir, data.image_shape)
        _require_training_settings(config, self._workdir)
        self._selection = select_images(config, self._workdir, stage_name, data, self._loaded_model)
        self._needs_accuracy_check = distributed.is_primary() and data.kind != "attacked"
        self.model = self._loaded_model.classifier
        self.data = self._selection.limited_images
        for message in self._selection.bias_warnings:
            warnings.warn(message, stacklevel=3)

    @contextlib.contextmanager
    def open_stage(self, settings: Json, variants: Sequence[Json] = ()) -> Iterator[Stage]:
        """Locks the stage, and records or checks its settings.

        Args:
            settings: All that determines the rows, apart from the model and the data.
            variants: For `attack`, the settings that each get a directory of rows.
        """
        settings = settings | self._encode_inputs()
        about = self._encode_metadata()
        # A corrupt file must raise now: repairing it later changes the data's fingerprint.
        if not distributed.run_on_primary(lambda: has_output(self._workdir, self._stage_name)):
            distributed.run_on_all(self._validate_image_files)
        with open_stage(
            self._workdir,
            self._stage_name,
            settings,
            _encode_scoring_config(self._config, self._loaded_model.training_record),
            about,
            variants=variants,
            images=self._hash_images(),
        ) as stage:
            yield stage

    def warn_if_near_chance(
        self,
        executor: ForwardExecutor,
        read_image_sets: Callable[[Data], Iterable[Rows]] = lambda data: [data.images],
    ) -> None:
        """Warns, at most once, if the accuracy on a few images suggests mismatched labels.

        Args:
            executor: Runs the model with its defense.
            read_image_sets: Returns the versions of some test images, such as one per corruption.
                There is no warning if the accuracy on any version is well above chance.
        """
        subset = self.data[:: max(1, len(self.data) // _ACCURACY_CHECK_IMAGE_COUNT)]
        if not self._needs_accuracy_check or len(subset) < _MIN_ACCURACY_CHECK_IMAGE_COUNT:
            return
        self._needs_accuracy_check = False
        min_accuracy = min(0.6, 0.05 + 2 / executor.class_count)
        max_accuracy = 0.0
        for images in read_image_sets(subset):
            accuracy = np.mean(estimate_labels(executor, images, subset.ids) == subset.labels)
            if accuracy >= min_accuracy:
                return
            max_accuracy = max(max_accuracy, accuracy)
        warnings.warn(
            f"The model classifies only {max_accuracy:.0%} of {len(subset)} test images correctly, "
            "which is near chance. Check that the labels, the data, its normalisation and the "
            "defense are those of its training.",
            stacklevel=3,
        )

    def compute_missing_rows[Row: Mapping[str, Any]](
        self,
        stage: Stage,
        compute_rows: Callable[[Data], Iterator[Row]],
        score_row: Callable[[Row], float],
        score_label: str,
        variant: tuple[Path, Json] | None = None,
    ) -> list[Row]:
        """Returns each image's row in order of id. The hosts divide the images that have none.

        Args:
            stage: The open stage.
            compute_rows: Yields a row for each given image, in any order. Each is stored at once.
            score_row: Returns a row's value in [0, 1], whose sum the progress bar shows.
            score_label: The text after that sum.
            variant: For `attack`, the directory of the rows and their setting.
        """
        directory, setting = variant or (stage.directory, None)
        digests = RowDigests(stage.record, setting)
        requested_ids = set(self.data.ids.tolist())
        stored_rows = distributed.run_on_primary(
            lambda: [row for row in read_rows(directory, digests) if row["id"] in requested_ids]
        )
        has_row = np.isin(self.data.ids, [row["id"] for row in stored_rows])
        local_data = self.data[np.flatnonzero(~has_row)[distributed.get_local_slice()]]

        def compute_local_rows() -> list[Row]:
            rows = []
            writer = RowWriter(directory)
            total_score = sum(map(score_row, stored_rows))
            with self._make_progress_bar(directory, len(stored_rows), len(local_data)) as bar:
                for row in compute_rows(local_data):
                    writer.write(digests.add_digest(row))
                    rows.append(row)
                    total_score += score_row(row)
                    bar.set_postfix_str(f"{total_score:.0f} {score_label}", refresh=False)
                    bar.update()
            return rows

        new_rows = [row for rows in distributed.run_on_all(compute_local_rows) for row in rows]
        return sorted(stored_rows + new_rows, key=lambda row: row["id"])

    def _make_progress_bar(self, directory: Path, stored_count: int, missing_count: int) -> tqdm:
        description = directory.relative_to(self._workdir).as_posix()
        if jax.process_count() > 1:
            description += f", on the first of {jax.process_count()} hosts"
        # Images finish in bursts, so the remaining time is estimated from the overall rate.
        options: Json = {"unit": "image", "initial": stored_count, "smoothing": 0}
        if not distributed.is_primary():
            options["disable"] = True  # Otherwise the key is absent, so that TQDM_DISABLE applies.
        return tqdm(desc=description, total=stored_count + missing_count, **options)

    def _encode_inputs(self) -> Json:
        """Returns the settings that identify the model and the data."""
        dtype = self._config.model.dtype
        all_images = self._selection.all_images
        settings = {
            "checkpoint": self._loaded_model.fingerprint,
            "dtype": None if dtype == "float32" else dtype,
            "data": {"images": len(all_images), "contents": all_images.compute_fingerprint()},
        }
        denoiser_settings = self._loaded_model.denoiser_settings
        return settings | {"denoiser": denoiser_settings} if denoiser_settings else settings

    def _encode_metadata(self) -> Json:
        """Returns what a report needs besides the settings."""
        training_record = self._loaded_model.training_record
        all_images = self._selection.all_images
        return {
            "training": training_record["settings"] if training_record else None,
            "kind": all_images.kind,
            "image_shape": list(all_images.image_shape),
            "source": self._source_data.compute_fingerprint(),
            "class_names": self._loaded_model.class_names,
            "caveats": self._selection.bias_warnings,
            "limit": len(self.data),
            **self._selection.about,
        }

    def _hash_images(self) -> dict[str, str]:
        """Hashes the images to score or, to upgrade format 1, all that may have a row."""

        def is_format_1() -> bool:
            record = read_record(self._workdir, self._stage_name)
            return record is not None and record["format"] == 1

        data = self._selection.all_images if distributed.run_on_primary(is_format_1) else self.data
        shards = distributed.run_on_all(lambda: hash_images(data[distributed.get_local_slice()]))
        return {image_id: digest for shard in shards for image_id, digest in shard.items()}

    def _validate_image_files(self) -> None:
        """Decodes this host's images, which raises InputError for a corrupt file."""
        images = self.data[distributed.get_local_slice()].images
        if isinstance(images, LazyArray):
            for start in range(0, len(images), _VALIDATION_BATCH_SIZE):
                np.asarray(images[start : start + _VALIDATION_BATCH_SIZE])


def _require_training_settings(config: ExperimentConfig, workdir: Path) -> None:
    """Raises InputError if `workdir` holds a training run with another smoothing or network."""
    record = read_record(workdir, "train")
    if record is None:
        return
    stored, current = (
        encode_defense(make_smoothing(source))
        | {"model": _merge_model_fields(source.encoded, config)}
        for source in (parse_recorded_config(record["config"]), config)
    )
    if differences := list_differences(stored, current):
        raise InputError(
            f"{workdir} was trained with other settings: {differences}. To score its model with "
            "other noise, name it in --config.model.run and choose another --workdir."
        )


def _encode_scoring_config(config: ExperimentConfig, training_record: Record | None) -> Json:
    """Returns the config to record, with the `train` and `model` sections of the scored model."""
    training_config = training_record["config"] if training_record else config.encoded
    model_fields = _merge_model_fields(training_config, config)
    return config.encoded | {"train": training_config["train"], "model": model_fields}


def _merge_model_fields(training_config: Json, config: ExperimentConfig) -> Json:
    """Returns the `model` section of `training_config` with the fields that scoring may change."""
    scoring_fields = {name: config.encoded["model"][name] for name in ("run", "dtype")}
    return training_config["model"] | scoring_fields | {"denoiser": config.model.denoiser or ""}
