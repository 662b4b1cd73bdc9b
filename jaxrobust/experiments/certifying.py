"""`jaxrobust certify`: certifies the test images, and stores a row for each as it finishes."""

import functools
import operator
import warnings
from collections.abc import Iterator
from typing import cast

import numpy as np
from ml_collections import ConfigDict

from jaxrobust.certification import Status, Votes
from jaxrobust.certification.api import Certifier
from jaxrobust.certification.base import Request
from jaxrobust.certification.result import Certificate, VoteCount
from jaxrobust.data import Dataset
from jaxrobust.errors import InputError
from jaxrobust.experiments.config import ExperimentConfig, parse_config
from jaxrobust.experiments.datasets import load_evaluation_data
from jaxrobust.experiments.factories import make_certification_method
from jaxrobust.experiments.resumable import ScoringRun
from jaxrobust.runs import schema
from jaxrobust.runs.directory import PathLike, require_record, resolve_workdir
from jaxrobust.runs.encoding import decode_smoothing, encode_defense, encode_threat
from jaxrobust.runs.results import load_results
from jaxrobust.runs.rows import CertifyRow, StoredVotes
from jaxrobust.runs.schema import Json


def certify(config: ConfigDict, workdir: PathLike) -> list[CertifyRow]:
    """Certifies the config's test images, skipping those that have a row in `workdir`.

    Args:
        config: The config. The model is `model.run`, or else the one trained in `workdir`.
        workdir: The run directory.

    Returns:
        A row for each test image, in order of id.
    """
    parsed = parse_config(config)
    data = load_evaluation_data(parsed)
    if parsed.defense == "barrage":
        warnings.warn(
            "certify does not apply defense=barrage. These certificates are for the model with "
            "config.smoothing as its only defense.",
            stacklevel=2,
        )
    method = make_certification_method(parsed, data.image_shape)
    run = ScoringRun(parsed, workdir, "certify", data)
    certifier = Certifier(
        run.model, method, key=parsed.root_key, chunk_size=parsed.certify.chunk_size
    )
    with run.open_stage(_encode_settings(parsed, method.request)) as stage:
        run.warn_if_near_chance(certifier.executor)
        return run.compute_missing_rows(
            stage,
            functools.partial(_compute_rows, certifier),
            score_row=operator.itemgetter("certified_correct"),
            score_label="certified and correct",
        )


def load_votes(workdir: PathLike) -> Votes:
    """Returns the votes that `certify.method=fixed` stored, which can certify other threats.

    Args:
        workdir: The run directory.

    Returns:
        The votes of each certified image, in order of id.
    """
    rows = load_results(workdir, "certify")
    settings = require_record(resolve_workdir(workdir), "certify")["settings"]
    if settings["method"] != "fixed":
        raise InputError(
            f"load_votes requires certify.method='fixed', but {workdir} used "
            f"{settings['method']!r}, whose vote counts give no bound for other threats. "
            "Certify with --config.certify.method=fixed."
        )
    counts = [VoteCount(**schema.VOTES.decode(row["votes"])) for row in rows]
    true_labels = np.array([row["true_label"] for row in rows])
    return Votes(counts, true_labels, decode_smoothing(settings["smoothing"]), settings["alpha"])


def _encode_settings(config: ExperimentConfig, request: Request) -> Json:
    """Returns the settings that determine the rows, apart from the model and the data."""
    is_anchors = request.method == "anchors"
    return encode_defense(request.smoothing) | {
        "seed": config.seed,
        "threat": encode_threat(request.threat),
        "alpha": request.alpha,
        "method": request.method,
        "max_draws": config.encoded["certify"]["max_draws"],  # 0 for the default.
        "anchors": schema.ANCHORS.encode(request.options) if is_anchors else None,
    }


def _compute_rows(certifier: Certifier, data: Dataset) -> Iterator[CertifyRow]:
    for index, certificate in certifier.run(data.images, data.ids):
        yield _make_row(int(data.ids[index]), int(data.labels[index]), certificate)


def _make_row(image_id: int, true_label: int, certificate: Certificate) -> CertifyRow:
    is_abstention = certificate.status == Status.ABSTAINED
    is_certified = certificate.status == Status.CERTIFIED
    row: CertifyRow = {
        "id": image_id,
        "true_label": true_label,
        "label": None if is_abstention else certificate.label,
        "status": certificate.status.value,
        "certified": is_certified,
        "certified_correct": is_certified and certificate.label == true_label,
        "radius": certificate.radius,
        "interval": None if is_abstention else [float(end) for end in certificate.interval],
        "forward_passes": certificate.forward_passes,
    }
    if certificate.votes:
        row["votes"] = cast(StoredVotes, schema.VOTES.encode(certificate.votes))
    return row
