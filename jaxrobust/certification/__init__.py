"""Certificates for smoothed classifiers. docs/certificates.md has the statement and its proof."""

from jaxrobust.certification.api import certify
from jaxrobust.certification.certificates import Certificates, Votes
from jaxrobust.certification.geometric.anchors import Anchors
from jaxrobust.certification.result import Status

__all__ = ["Anchors", "Certificates", "Status", "Votes", "certify"]
