import pytest

from jaxrobust import InputError, Smoothing, Threat, Votes
from jaxrobust.certification.result import VoteCount

CONTRAST_VOTES = Votes([VoteCount(1, 10_000, 10_000)], None, Smoothing(contrast=0.3), 0.001)


def test_votes_certify_no_contrast_factor_that_would_clip():
    clipped = CONTRAST_VOTES.certify(Threat(contrast=(-0.2, 0)))
    unclipped = CONTRAST_VOTES.certify(Threat(contrast=(-0.2, 0), clip=False))
    assert clipped.certified[0]
    assert (clipped.interval[0, 1], clipped.radius[0]) == (1, 0)
    assert clipped.interval[0, 0] == unclipped.interval[0, 0] < 0.8
    assert unclipped.interval[0, 1] > 1.2


@pytest.mark.parametrize(
    ("threat", "message"),
    [
        (Threat(contrast=0.2), "clip=False"),
        (Threat(blur=1, clip=False), "needs blur noise"),
        (Threat(rotation=1), "takes a Threat of"),
        (Threat(), "takes a Threat of"),
        (0.2, "takes a Threat of"),
    ],
    ids=str,
)
def test_votes_certify_raises_input_error_for_unsupported_threat(threat, message):
    with pytest.raises(InputError, match=message):
        CONTRAST_VOTES.certify(threat)
