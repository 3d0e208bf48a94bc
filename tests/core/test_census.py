import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sonic
from sonic.core.census import AnalyticCensus
from sonic.core.dtypes import DType
from sonic.core.pattern import Pattern
from sonic.core.sparsity import parse_sparsity
from sonic.core.tiles import Format
from tests.kernels.weights import mixed, packed_as


def cuts(length):
    inner = st.lists(st.sampled_from([*range(0, length, 128), length]), max_size=3)
    return inner.map(lambda points: sorted([0, *points, length]))


@settings(max_examples=25, deadline=None)
@given(cuts(700), cuts(900))
def test_a_blocks_count_is_what_packing_that_block_finds(row_cuts, col_cuts):
    weight = mixed(700, 900, kinds="sdbe.")
    blocks = packed_as(weight, "be").census.blocks(row_cuts, col_cuts)
    for i, (top, bottom) in enumerate(itertools.pairwise(row_cuts)):
        for j, (left, right) in enumerate(itertools.pairwise(col_cuts)):
            own = packed_as(weight[top:bottom, left:right], "be").census.whole()
            for found, expected in zip(blocks.tallies, own.tallies, strict=True):
                counted = {format: n[i, j] for format, n in found.items() if n[i, j]}
                assert counted == {format: n.item() for format, n in expected.items() if n.item()}


def test_each_part_of_a_cut_tile_costs_a_whole_one():
    blocks = packed_as(torch.ones(10, 5), "").census.blocks([0, 3, 3, 10], [0, 5])
    assert blocks.tiles[Format.DENSE].ravel() == pytest.approx([1, 0, 1])


def test_a_huge_grid_is_queried_from_its_few_tiles():
    diagonal, side = np.arange(1000) * 131_072, 1 << 27
    census = Pattern((side, side), diagonal, diagonal).census(DType.FP32)
    halves = [0, side // 2, side]
    assert census.blocks(halves, halves).nonzeros[Format.SCATTERED].tolist() == [[512, 0], [0, 488]]


@pytest.mark.parametrize(
    "pattern",
    ["dense", "2:4", "1:4", "2:8", "4:8", "1:2", "1:3", "2:5", "2:4@50%", "90%", "99.9%", "100%"],
)
def test_a_shape_alone_predicts_the_census_of_a_pruned_weight(pattern):
    weight = torch.randn(1024, 2048, generator=torch.Generator().manual_seed(0)).half()
    found = sonic.pack(sonic.prune(weight, pattern)).census.counts
    expected = AnalyticCensus((1024, 2048), parse_sparsity(pattern), DType.FP16).counts
    assert found == expected


@pytest.mark.parametrize("text", ["", "90", "5:4", "0:4", "2:4@150%", "101%", "2/4", "-5%", 0.5])
def test_what_is_not_a_pattern_is_refused_with_its_text(text):
    with pytest.raises(sonic.SonicError, match=f'sparsity "?{text}'):
        parse_sparsity(text)


@pytest.mark.parametrize("text", ["dense", "2:4", "2:4@12.5%", "99.9%", "7%"])
def test_a_pattern_prints_as_it_is_written(text):
    assert str(parse_sparsity(f" {text.upper()} ")) == text
