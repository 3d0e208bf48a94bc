import runpy
import sys

import pytest

from tests.conftest import ROOT


@pytest.mark.parametrize(
    ("name", "page"),
    [
        ("pcie_or_nvlink", "README.md"),
        ("superpod_scaling", "docs/whatif.md"),
        ("vector_add", "docs/whatif.md"),
    ],
)
def test_a_worked_example_concludes_what_the_manual_quotes(name, page, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, str(tmp_path)])
    sweep = runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["sweep"]
    [picture], text = tmp_path.iterdir(), (ROOT / page).read_text()
    assert f"> {sweep.conclusion}" in text
    assert f"plots/{picture.name})" in text
    assert (ROOT / "docs" / "plots" / picture.name).is_file()
