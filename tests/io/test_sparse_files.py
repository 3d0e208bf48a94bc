"""Matrix Market and .smtx files are read as their formats define, and damaged ones refused."""

import bz2
import gzip
import warnings

import numpy as np
import pytest
import torch
from scipy import io, sparse

import sonic
from sonic import SonicError, SonicWarning

MARKET = "%%MatrixMarket matrix coordinate real general\n% a note\n2 3 2\n1 3 1.5\n2 1 -2e3\n"
SMTX = "2, 3, 3\n0 1 3\n2 0 1\n"


@pytest.fixture
def load(tmp_path):
    def load(content, name="m.mtx"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return sonic.load_matrix(tmp_path / name)

    return load


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (MARKET, "m.MTX"),
        (gzip.compress(MARKET.encode()), "m.mtx.gz"),
        (bz2.compress(MARKET.encode()), "m.mtx.bz2"),
        (MARKET, "unpacked-by-a-browser.mtx.gz"),
        (MARKET.replace("\n", "\r\n").encode("utf-16"), "m.mtx"),
        (MARKET.strip().encode("utf-8-sig"), "m.mtx"),
    ],
    ids=lambda value: value if "mtx" in str(value).lower() else "",
)
def test_matrix_market_gives_a_sparse_fp64_tensor_however_it_was_saved(load, content, name):
    matrix = load(content, name)
    assert (matrix.is_sparse, matrix.dtype) == (True, torch.float64)
    assert matrix.to_dense().tolist() == [[0, 0, 1.5], [-2000, 0, 0]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("coordinate pattern symmetric\n2 2 1\n2 1", [[0, 1], [1, 0]]),
        ("coordinate integer skew-symmetric\n2 2 2\n2 1 3\n2 1 4", [[0, -7], [7, 0]]),
        ("array real general\n2 2\n1\n2\n-Inf\n4", [[1, -np.inf], [2, 4]]),
        ("coordinate real general\n1 2 1\n1 2 +1.5E+01", [[0, 15]]),
        ("coordinate real general\n1 2 0", [[0, 0]]),
    ],
)
def test_symmetry_repeats_and_arrays_are_read_as_the_format_says(load, text, expected):
    assert load(f"%%MatrixMarket matrix {text}").to_dense().tolist() == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1.5", "1,5", r"m.mtx:4: '1 3 1,5' is not numbers"),
        ("-2e3", "-2D3", "m.mtx:5"),
        ("1.5", "1 500", "m.mtx:4: .* a row, a column and a value"),
        ("1.5", "1.500.000", "m.mtx:4"),
        ("1.5", "1.5-300", "m.mtx:4"),
        ("-2e3", "-2e", "m.mtx:5"),
        ("-2e3", "-2e999", "beyond 1.8e308"),
        (MARKET, MARKET.replace("a note", "no inf").replace("e3", "e999"), "beyond 1.8e308"),
        ("real", "pattern", "m.mtx:4: .* a row and a column"),
        (MARKET, "\n\n" + MARKET.replace("1.5", "1,5"), "m.mtx:6:"),
        (MARKET, "\n\n" + MARKET.replace("1 3 1.5", "1 4 1.5"), "Line 6"),
        (MARKET, "%%MatrixMarket matrix array real symmetric\n2 2\n1.5\n2.5", "lists 2 values"),
        (MARKET, "%%MatrixMarket matrix array real general\n1 2\n1 2\n3 4", "m.mtx:3: .*one value"),
        (MARKET, "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (MARKET, "\n<!DOCTYPE html>\n", "a web page"),
        ("real", "integer", "Write whole numbers"),
        ("real", "complex", "complex numbers"),
        ("matrix", "vector", "holds a vector"),
        ("general", "symmetric", "not square"),
        ("2 3 2", "2 3 3", "not a whole Matrix Market file"),
        ("2 3 2", "2 3 1", "not a whole Matrix Market file"),
        ("2 3 2", "2 3 99999999999", "too short"),
        ("1 3 1.5", "1 4 1.5", "Line 4"),
        ("1 3 1.5", "0 3 1.5", "Line 4"),
        ("%%MatrixMarket", "", "not a whole Matrix Market file"),
        (MARKET, "", "is empty"),
    ],
)
def test_a_damaged_matrix_market_file_is_refused(load, old, new, message):
    with pytest.raises(SonicError, match=message):
        load(MARKET.replace(old, new))


def test_one_damaged_line_is_found_wherever_the_blocks_of_a_long_file_end(load, monkeypatch):
    lines = [f"{row} 1 {row / 7}" for row in range(1, 21)]
    header = "%%MatrixMarket matrix coordinate real general\n20 1 20\n"
    monkeypatch.setattr("sonic.io.matrix_market.MIB", 37)
    assert load(header + "\n".join(lines)).values().tolist() == [row / 7 for row in range(1, 21)]
    for place, line in enumerate(lines):
        with pytest.raises(SonicError, match=f"m.mtx:{place + 3}:"):
            load(header + "\n".join([*lines[:place], line + " 1", *lines[place + 1 :]]))


def test_a_download_cut_short_and_an_integer_that_would_be_rounded_are_refused(load):
    with pytest.raises(SonicError, match="is damaged"):
        load(gzip.compress(MARKET.encode())[:-12], "m.mtx.gz")
    with pytest.raises(SonicError, match=r"beyond 2\^53"):
        load(f"%%MatrixMarket matrix coordinate integer general\n1 1 1\n1 1 {2**53 + 1}")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("real symmetric\n2 2 3\n1 2 5\n2 1 5\n2 2 1", [[0, 5], [5, 1]]),
        ("real symmetric\n2 2 3\n1 2 5\n2 1 2\n2 1 3", [[0, 5], [5, 0]]),
        ("integer skew-symmetric\n2 2 2\n1 2 -5\n2 1 5", [[0, -5], [5, 0]]),
        ("pattern symmetric\n3 3 3\n1 2\n2 1\n2 3", [[0, 1, 0], [1, 0, 1], [0, 1, 0]]),
        ("real symmetric\n3 3 2\n1 2 5\n3 1 7", [[0, 5, 7], [5, 0, 0], [7, 0, 0]]),
    ],
)
def test_a_symmetric_file_that_lists_both_halves_is_not_doubled(load, text, expected):
    assert load(f"%%MatrixMarket matrix coordinate {text}").to_dense().tolist() == expected


def test_repeats_are_summed_in_the_files_order_so_a_symmetric_matrix_stays_so(load):
    generator = np.random.default_rng(0)
    cols, rows = np.sort(generator.integers(8, size=(2, 500)), axis=0)
    values = generator.standard_normal(500)
    lines = map("{} {} {}\n".format, rows + 1, cols + 1, values)
    matrix = load("%%MatrixMarket matrix coordinate real symmetric\n8 8 500\n" + "".join(lines))
    lower = np.bincount(8 * rows + cols, values, 64).reshape(8, 8)
    assert matrix.to_dense().tolist() == (lower + np.tril(lower, -1).T).tolist()


@pytest.mark.parametrize("height", [3, 2**40])
def test_entries_are_sorted_and_empty_rows_take_no_memory(load, height):
    header = f"%%MatrixMarket matrix coordinate real general\n{height} 3 3\n"
    matrix = load(f"{header}{height} 1 4\n1 3 0\n1 2 6\n")
    assert matrix.indices().tolist() == [[0, 0, height - 1], [1, 2, 0]]
    assert matrix.values().tolist() == [6, 0, 4]


def test_halves_that_disagree_are_refused(load):
    with pytest.raises(SonicError, match=r"\(2, 1\) and \(1, 2\) disagree"):
        load("%%MatrixMarket matrix coordinate real symmetric\n2 2 2\n1 2 5\n2 1 6")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("coordinate integer general\n1 2 2\n1 1 2\n1 2 1e+05", [[2, 100_000]]),
        ("coordinate integer general\n1 2 2\n1 1 -1.5E3\n1 2 7.", [[-1500, 7]]),
        ("coordinate real general\n1e+00 2.0 1\n1.000e+00 2.000e+00 2.5e-01", [[0, 0.25]]),
        ("array integer general\n1 2\n3e+05\n4.0", [[300_000, 4]]),
    ],
)
def test_a_whole_number_may_be_written_with_a_point_or_an_exponent(load, text, expected):
    assert load(f"%%MatrixMarket matrix {text}").to_dense().tolist() == expected


@pytest.mark.parametrize("line", ["1 1 15e-1", "1.5 1 1", "1 1 1e999", f"1 1 {2**53 + 1}.0"])
def test_a_number_that_is_no_exact_integer_is_refused_where_one_is_due(load, line):
    with pytest.raises(SonicError, match=r"whole numbers|beyond 2\^53"):
        load(f"%%MatrixMarket matrix coordinate integer general\n2 2 1\n{line}")


def test_smtx_gives_ones_and_says_so(load):
    with pytest.warns(SonicWarning, match="no values"):
        assert load(SMTX, "m.smtx").to_dense().tolist() == [[0, 0, 1], [1, 1, 0]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("2 0 1", "2 0", "lists 2 of its 3"),
        ("2 0 1", "3 0 1", "outside 0 to 2"),
        ("2 0 1", "2 0 x", "whole numbers"),
        ("0 1 3", "0 3", "2 pointers for 2 rows"),
        ("0 1 3", "0 4 3", "do not rise"),
        (SMTX, "\n", "three lines"),
        (SMTX, SMTX * 2, "more than three lines"),
    ],
)
def test_a_damaged_smtx_file_is_refused(load, old, new, message):
    with pytest.raises(SonicError, match=message):
        load(SMTX.replace(old, new), "m.smtx")


def test_every_public_matrix_market_file_loads_as_scipy_reads_it_or_is_refused(public_data):
    files = sorted(public_data.glob("matri*/**/*.mtx*"))
    assert len(files) > 60
    for file in files:
        if file.name.startswith("vector") or io.mminfo(file)[4] == "complex":
            with pytest.raises(SonicError, match=r"holds (a vector|complex numbers)"):
                sonic.load_matrix(file)
            continue
        ours = sonic.load_matrix(file).to_sparse().coalesce()
        found = sparse.csr_array((ours.values().numpy(), ours.indices().numpy()), ours.shape)
        assert (found != sparse.csr_array(io.mmread(file))).nnz == 0, file


def test_public_matrices_keep_their_range_and_their_stored_zeros(public_data):
    folder = public_data / "matrices"
    with pytest.raises(SonicError, match="overflow fp16"):
        sonic.load_matrix(folder / "bcsstk13.mtx", "fp16")
    zenios = sonic.load_matrix(folder / "zenios.mtx")
    stored = zenios.values()
    assert sonic.pack(zenios).census.nonzeros.sum() == len(stored) > stored.count_nonzero()
    for file in folder.glob("*.smtx"):
        with warnings.catch_warnings(action="ignore"):
            matrix = sonic.load_matrix(file)
        sizes = list(map(int, file.read_text().partition("\n")[0].split(",")))
        assert [*matrix.shape, matrix.sum()] == sizes
