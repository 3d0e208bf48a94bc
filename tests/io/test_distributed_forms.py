"""Matrices are read in the forms in which SuiteSparse, SNAP and OGB distribute them."""

import gzip
import io
import tarfile

import numpy as np
import pytest
from scipy import sparse
from scipy.io import hb_write, savemat

import sonic
from sonic import SonicError, SonicWarning
from tests.io.test_sparse_files import MARKET, load  # noqa: F401

# ruff: noqa: F811

MATRIX = [[0, 0, 1.5], [-2000, 0, 0]]
COLUMN = "%%MatrixMarket matrix array real general\n2 1\n7\n8\n"
BOEING = """A title|key
             3             1             1             1
rsa                        2             2             2             0
(26I3)          (40I2)          (1P,3D9.2)
  1  3  3
 1 2
-1.50D+00-2.00D+01
"""
EDGES = [[0, 1, 0], [0, 0, 1], [0, 0, 0]]


def tar(**members):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        for name, text in members.items():
            member = tarfile.TarInfo(f"web/{name}.mtx")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return content.getvalue()


def mat(**variables):
    content = io.BytesIO()
    savemat(content, variables)
    return content.getvalue()


PROBLEM = mat(Problem={"name": "web", "A": sparse.csc_array(MATRIX), "aux": {"xy": np.eye(2)}})
NO_SUCH_TYPE = mat(a=np.eye(2)).replace(b"\x09\0\0\0\x20", b"\x08\0\0\0\x20")
"""scipy follows a null pointer on this file."""


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("web.tar.gz", tar(web_b=COLUMN, web=MARKET), MATRIX),
        ("web.tgz", tar(other=MARKET), MATRIX),
        ("web.mat", PROBLEM, MATRIX),
        ("web.mat", mat(n=3, mask=sparse.csc_array(np.array(EDGES, bool))), EDGES),
        ("web.rb", BOEING, [[-1.5, -20], [-20, 0]]),
        ("web.rb", BOEING.replace("rsa", "rua"), [[-1.5, 0], [-20, 0]]),
        ("web.rb", BOEING.replace("rsa", "rza"), [[-1.5, 20], [-20, 0]]),
        ("web.rb", BOEING.replace("rsa", "psa"), [[1, 1], [1, 0]]),
        ("web.txt", "# Directed graph\n# From\tTo\n0\t1\n1\t2\n", EDGES),
        ("web.txt", "# Undirected graph\n0 1\n1 0\n1 2", [[0, 1, 0], [1, 0, 1], [0, 1, 0]]),
        ("web.txt", "# Nodes: 3 Edges: 1\n0 0\n", np.diag([1, 0, 0]).tolist()),
        ("edge.csv.gz", gzip.compress(b"0,1\n1,2\n"), EDGES),
        ("edge.csv", '"source";"target"\r\n0;1\r\n;\r\n"1";2\r\n', EDGES),
        ("edge.csv", "# Rows with #N/A are left out\n0,1\n  \n1,2\n", EDGES),
        ("market.txt", MARKET, MATRIX),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_each_form_gives_its_matrix(load, name, content, expected):
    assert load(content, name).to_dense().tolist() == expected


def test_what_scipy_writes_as_harwell_boeing_is_read(tmp_path):
    matrix = sparse.random(30, 200, density=0.1, random_state=0, format="csc")
    hb_write(tmp_path / "m.rb", matrix)
    np.testing.assert_allclose(sonic.load_matrix(tmp_path / "m.rb").to_dense(), matrix.toarray())


def test_the_other_matrices_of_a_download_can_be_named(load, tmp_path):
    load(tar(web_b=COLUMN, web=MARKET), "web.tar.gz")
    (tmp_path / "web.mat").write_bytes(PROBLEM)
    assert sonic.load_matrix(f"{tmp_path}/web.tar.gz:web_b").tolist() == [[7], [8]]
    assert sonic.load_matrix(f"{tmp_path}/web.mat:Problem.aux.xy").tolist() == [[1, 0], [0, 1]]


def test_a_third_number_is_a_weight_and_that_is_said(load):
    with pytest.warns(SonicWarning, match="as its weight"):
        assert load("1 0 2.5\n1 0 1\n", "web.edges").to_dense().tolist() == [[0, 0], [3.5, 0]]


@pytest.mark.filterwarnings("ignore:.*as its weight")
@pytest.mark.parametrize("gap", [" ", "\t", ",", ";"])
def test_plain_edges_are_read_exactly_without_numpys_slow_parser(load, monkeypatch, gap):
    monkeypatch.delattr(np, "loadtxt")
    weights = [0.1, -2.5e-300, 1e22, 7.0, 2 / 3]
    lines = (f"{row}{gap}{4 - row}{gap}{weight}" for row, weight in enumerate(weights))
    matrix = load("# Weighted\n" + "\n".join(lines), "web.txt")
    assert matrix.to_dense().flip(1).diag().tolist() == weights


@pytest.mark.parametrize(
    "banner",
    [
        "%MatrixMarket matrix coordinate double general",
        "%%%%MatrixMarket MATRIX Coordinate float unsymmetric",
        "%% matrixmarket matrix sparse real",
    ],
)
def test_a_banner_may_have_the_words_that_programs_write(load, banner):
    assert load(banner + MARKET[MARKET.index("\n") :]).to_dense().tolist() == MATRIX


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("web.tar.gz", tar(a=MARKET, b=MARKET), "holds 2 matrices"),
        ("web.tar.gz", tar(), "holds no .mtx"),
        ("web.tar.gz", tar(web=MARKET.replace("1.5", "1,5")), "web/web.mtx:4"),
        ("web.tar", "no archive", "not a whole tar"),
        ("web.mat", b"MATLAB 7.3".ljust(124) + b"\0\2IM", "-v7"),
        ("web.mat", NO_SUCH_TYPE, "not a whole MATLAB"),
        ("web.rb", BOEING.replace("rsa", "cha"), '"cha"'),
        ("web.rb", BOEING[:-10], "not a whole Rutherford"),
        ("web.rb", BOEING.replace("  1  3  3", "  1  3  2"), "pointers"),
        ("web.rb", BOEING.replace("\n 1 2\n", "\n 1 3\n"), "no sparse matrix"),
        ("web.txt", "0 1\n2\n", "not a list of edges"),
        ("web.txt", "0 1\n2\n3 4 5\n", "not a list of edges"),
        ("web.txt", "0 1 2\n2 1 1,5\n", "not a list of edges"),
        ("web.txt", "0 1 2\n2 1 1.5.2\n", "not a list of edges"),
        ("web.csv", "0,1\n#REF!,2\n", "the node #REF!"),
        ("web.txt", "#N/A\t2\n0\t1\n", "the node #N/A"),
        ("web.txt", "ann 1\n1 2\n", "ann 1"),
        ("web.csv", ",source,target\n0,5,6\n", "starts with"),
        ("web.csv", "target,source\n5,6\n", "starts with"),
        ("web.txt", "# Undirected\n0 1 2\n1 0 3\n", r"\(1, 0\) and \(0, 1\) disagree"),
        ("web.txt", "0 1.5\n", "the node 1.5"),
        ("web.txt", "0 -1\n", "the node -1"),
        ("web.csv", "1,2,3,4\n", "lines of 4 numbers"),
        ("web.csv", "ann,bob\n", "no line that starts with a number"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_what_is_damaged_or_ambiguous_is_refused(load, name, content, message):
    with pytest.raises(SonicError, match=message):
        load(content, name)
