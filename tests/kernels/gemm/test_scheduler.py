"""The tables that the tuned kernels follow, checked without a GPU."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sonic
from sonic.core.census import TileCensus
from sonic.core.dtypes import DType
from sonic.core.matmul import Matmul
from sonic.core.precision import Precision
from sonic.core.tiles import Format
from sonic.kernels.gemm.tuned import heuristics
from sonic.kernels.gemm.tuned.configs import CONFIGS, Config, configs_for
from sonic.kernels.gemm.tuned.scheduler import PUBLISH
from sonic.kernels.gemm.tuned.steps import walk
from sonic.kernels.jit import tuning_cache

H100 = heuristics.Gpu(sm_count=132, shared_bytes_per_sm=228 * 1024, dram_bytes_per_s=3.35e12)
EMPTY, SPARSE, DENSE, BITMAPS = 0, 144, 256, (19, 208)


def census_of(lines):
    rows, cols = np.nonzero(lines)
    sizes = lines[rows, cols]
    formats = [Format.TWO_FOUR.code, Format.DENSE.code]
    codes = np.select([sizes == SPARSE, sizes == DENSE], formats, Format.BITMAP.code)
    shape = 128 * len(lines), 128 * lines.shape[1]
    return TileCensus(shape, rows, cols, sizes, sizes == SPARSE, codes)


def walks(lines):
    """Gives the steps and tables for a grid that has each tile's size in lines."""
    sizes = lines[lines > 0]
    return {band: walk(census_of(lines), sizes, sizes.cumsum() - sizes, band) for band in (1, 2)}


def product(lines, batch):
    return Matmul(census_of(lines).whole(), Precision.of(DType.FP16), batch=batch)


def ranked(lines, batch, path="hopper", gpu=H100):
    steps = {band: steps for band, (steps, _) in walks(lines).items()}
    configs = configs_for(path, census_of(lines), Precision.of(DType.FP16))
    return [choice for _, choice in heuristics.ranked(configs, steps, product(lines, batch), gpu)]


def programs_of(schedule):
    for row in range(schedule.programs):
        segments = []
        while row >= 0:
            segments.append(schedule.segments[row].tolist())
            row = segments[-1][6]
        yield segments


@st.composite
def grids(draw):
    random = np.random.default_rng(draw(st.integers(0, 10_000)))
    shape = draw(st.integers(1, 40)), draw(st.integers(1, 40))
    lines = random.choice([EMPTY, SPARSE, DENSE, *BITMAPS], shape, p=random.dirichlet([0.3] * 5))
    return lines * (random.random((shape[0], 1)) < draw(st.sampled_from([0.3, 1])))


@settings(max_examples=50, deadline=None)
@given(grids(), st.sampled_from([1, 2]))
def test_steps_load_every_byte_once_and_beside_its_columns(lines, band):
    steps, table = walks(lines)[band]
    starts = (np.cumsum(lines) - lines.ravel()).reshape(lines.shape)
    loaded = np.zeros(lines.sum(), dtype=int)
    for step, (column, code, *offsets) in enumerate(table[: len(steps.ops)].tolist()):
        top = (np.searchsorted(steps.band_starts, step, side="right") - 1) * band
        for side, offset in enumerate(offsets):
            if size := code >> 8 + 8 * side & 255:
                tile = top + side, column // 128
                assert offset == starts[tile] + column % 128 * lines[tile] // 128
                assert size in (lines[tile], lines[tile] / 2)
                assert size < lines[tile] or code >> 24 == 2
                loaded[offset : offset + size] += 1
    assert (loaded == 1).all()


@settings(max_examples=150, deadline=None)
@given(
    grids(), st.sampled_from(CONFIGS["hopper"]), st.integers(1, 140), st.integers(1, 16), st.data()
)
def test_a_schedule_does_all_the_work_once_and_cannot_deadlock(
    lines, config, programs, pieces, data
):
    choice = heuristics.Choice(config, programs, data.draw(st.sampled_from([1, 2])), pieces)
    batch, (steps, _) = data.draw(st.integers(1, 600)), walks(lines)[config.band]
    schedule = heuristics.schedule(choice, steps, product(lines, batch))
    assert 1 <= schedule.programs <= programs

    published, finished = {}, {}
    for segments in programs_of(schedule):
        for band, tile, first, stop, slot, others, following, _ in segments:
            if others == PUBLISH:
                assert slot not in published
                published[slot] = (band, tile, first, stop)
                continue
            # Only in its last segment, and only on programs that were launched before it.
            assert others < pieces
            assert not others or following < 0
            reached = stop
            for piece in map(published.pop, range(slot, slot + others)):
                assert piece[:3] == (band, tile, reached)
                reached = piece[3]
            assert (band, tile) not in finished
            finished[band, tile] = [first, reached]
    assert not published
    assert finished == {
        (band, tile): steps.band_starts[band : band + 2].tolist()
        for band in range(len(steps.band_starts) - 1)
        for tile in range(choice.tiles(batch))
    }


def test_dense_tiles_bunched_in_a_quarter_of_the_rows_are_shared_out_evenly():
    lines = np.full((168, 56), SPARSE)
    lines[:42] = DENSE
    steps, table = walks(lines)[1]
    choice = heuristics.Choice(CONFIGS["hopper"][0], programs=132, pieces=4)
    loads = [
        sum((table[first:stop, 1] >> 8 & 255).sum() for _, _, first, stop, *_ in segments)
        for segments in programs_of(heuristics.schedule(choice, steps, product(lines, 16)))
    ]
    assert max(loads) < 1.1 * lines.sum() / 132


@pytest.mark.parametrize("seed", range(20))
def test_units_that_may_be_halved_are_halved_when_programs_abound(seed):
    lines = np.where(np.random.default_rng(seed).random((40, 24)) < 0.8, DENSE, SPARSE)
    steps, _ = walks(lines)[1]
    choice = heuristics.Choice(CONFIGS["hopper"][0], programs=132, pieces=2)
    programs = programs_of(heuristics.schedule(choice, steps, product(lines, 16)))
    assert max(sum(stop - first for _, _, first, stop, *_ in own) for own in programs) < 28


def test_a_weight_of_few_rows_is_split_along_in_to_occupy_the_gpu():
    assert ranked(np.full((8, 400), SPARSE), 16)[0].pieces >= 6


@pytest.mark.parametrize("path", CONFIGS)
@pytest.mark.parametrize(
    "lines", [np.full((1, 1), EMPTY), np.full((3, 2), DENSE), np.full((1, 2), 50)]
)
def test_every_batch_has_a_choice(path, lines):
    assert all(
        ranked(lines, size, path) for size in set(map(heuristics.size_class, range(1, 4097)))
    )


def test_a_lone_sm_gets_no_cluster():
    gpu = heuristics.Gpu(1, H100.shared_bytes_per_sm, H100.dram_bytes_per_s)
    assert {choice.cluster for choice in ranked(np.full((4, 4), SPARSE), 512, gpu=gpu)} == {1}


def test_a_gpu_whose_driver_gives_no_memory_clock_has_a_choice():
    gpu = heuristics.Gpu(48, H100.shared_bytes_per_sm, dram_bytes_per_s=0)
    assert ranked(np.full((4, 4), SPARSE), 16, "ampere", gpu)


def test_results_that_were_stored_keep_their_key_and_another_precision_gets_another():
    lines = np.full((2, 1), SPARSE, dtype=np.int64)
    matmul = product(lines, 16)
    operands = ("weight", "activation", "output")
    others = [replace(matmul.precision, **{operand: DType.BF16}) for operand in operands]
    keys = [
        tuning_cache.key_of("hopper", H100, replace(matmul, precision=precision), [lines])
        for precision in (matmul.precision, *others)
    ]
    assert keys[0] == "b18c8d46b7b536fb5015598c0159e532"
    assert len(set(keys)) == 4


def test_a_remembered_choice_wins_over_the_heuristics(tmp_path, monkeypatch):
    monkeypatch.setenv("SONIC_CACHE", str(tmp_path / "cache"))
    choices = ranked(np.full((32, 32), SPARSE), 128)
    assert tuning_cache.recall("key", choices) == choices[0]
    tuning_cache.remember("key", choices[3])
    assert tuning_cache.recall("key", choices) == choices[3]
    assert tuning_cache.recall("key", choices[:3]) == choices[0]
    with tuning_cache.ignored():
        assert tuning_cache.recall("key", choices) == choices[0]


def test_a_choice_that_the_first_release_stored_is_followed(tmp_path, monkeypatch):
    monkeypatch.setenv("SONIC_CACHE", str(tmp_path))
    (tmp_path / "tuning").mkdir()
    (tmp_path / "tuning" / "key.json").write_text(
        '{"version": 1, "choice": {"config": {"path": "hopper", "batch_tile": 64, "band": 2, '
        '"stages": 4, "bitmaps": false}, "programs": 32, "cluster": 1, "pieces": 1}}'
    )
    choices = ranked(np.full((32, 32), SPARSE), 128)
    stored = heuristics.Choice(Config("hopper", batch_tile=64, band=2, stages=4), programs=32)
    assert tuning_cache.recall("key", choices) == stored != choices[0]


@pytest.mark.parametrize("text", ["", "[]", '{"version": 2, "choice": {}}', '{"version": 1}'])
def test_a_damaged_or_newer_result_is_passed_over_with_a_warning(tmp_path, monkeypatch, text):
    monkeypatch.setenv("SONIC_CACHE", str(tmp_path))
    (tmp_path / "tuning").mkdir()
    (tmp_path / "tuning" / "key.json").write_text(text)
    choices = ranked(np.full((32, 32), SPARSE), 128)
    with pytest.warns(sonic.SonicWarning, match=r"key\.json"):
        assert tuning_cache.recall("key", choices) == choices[0]
