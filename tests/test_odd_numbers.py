"""An option that takes one number refuses anything else with a SonicError."""

from fractions import Fraction

import numpy as np
import pytest
import torch

import sonic

WORK = sonic.Workload.matmul((256, 256))
NO_NUMBERS = [np.array([8, 8]), torch.ones(2), torch.empty((), device="meta"), Fraction(10**400)]


def planned(**options):
    return sonic.plan(WORK, "hgx-h100x4", **options)


def compressed():
    return sonic.Codec().compress(torch.ones(8, 8))


TAKERS = {
    "batch": lambda value: planned(batch=value),
    "calls": lambda value: planned(batch={16: value}),
    "shards": lambda value: planned(shards=value),
    "deadline": lambda value: planned(deadline=value),
    "max_padding": lambda value: planned(max_padding=value),
    "slowdown": lambda value: sonic.whatif(WORK, "hgx-h100x4", slow_pe={1: value}),
    "block_shape": lambda value: sonic.Codec((value, 8)),
    "factor": lambda value: compressed() * value,
    "correction": lambda value: compressed().variance(correction=value),
}


@pytest.mark.parametrize("name", TAKERS)
def test_what_is_not_one_number_is_refused_by_name(name):
    for value in NO_NUMBERS:
        with pytest.raises(sonic.SonicError, match=name):
            TAKERS[name](value)


def test_a_number_of_numpy_or_torch_counts_as_pythons():
    plan = planned(batch={np.int64(4): torch.tensor(3.0)}, shards=torch.tensor(2))
    assert plan.to_dict() == planned(batch={4: 3}, shards=2).to_dict()
    with pytest.raises(sonic.SonicError, match="whole number"):
        planned(batch=torch.tensor(1.5))


def test_a_mix_of_too_many_batches_is_refused():
    with pytest.raises(sonic.SonicError, match="257 sizes"):
        planned(batch=dict.fromkeys(range(1, 258), 1))
