"""Cases too many for `make test`, which runs a sample of them. `make test-all` runs them all."""

import pytest


def sampled(cases, *, sample):
    """Parameters, of which those outside the sample are marked as slow."""
    cases, sample = list(cases), set(sample)
    assert sample <= set(cases)
    return [pytest.param(*case, marks=[pytest.mark.slow] * (case not in sample)) for case in cases]
