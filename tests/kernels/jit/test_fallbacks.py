"""What happens on GPUs that the tests do not have, and where a kernel cannot be loaded."""

import sys

import pytest
import torch

import sonic
from sonic.kernels import decode_attention
from sonic.kernels.gemm import dead_channels, dispatch, padding, summation, values
from sonic.kernels.gemm.dense import DenseKernel
from sonic.kernels.gemm.interface import Target
from sonic.kernels.jit.cuda import capability_of, has_dependent_launch

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("reported", "hip", "capability", "has_pdl", "is_before_ampere"),
    [
        ((7, 5), None, 75, False, True),
        ((8, 0), None, 80, False, False),
        ((9, 0), None, 90, True, False),
        ((12, 1), None, 121, True, False),
        ((9, 4), "6.4", 0, False, False),
    ],
)
def test_only_nvidias_gpus_have_a_compute_capability(
    reported, hip, capability, has_pdl, is_before_ampere, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: reported)
    monkeypatch.setattr(torch.version, "hip", hip)
    device = torch.device("cuda", 0)
    assert capability_of(device) == capability
    assert has_dependent_launch(device) == has_pdl
    assert summation._is_before_ampere.__wrapped__(device) == is_before_ampere


@pytest.mark.parametrize(
    ("module", "load", "instead"),
    [
        ("padding", lambda: padding._checked_copy.__wrapped__(CPU, torch.half), None),
        ("conditional", lambda: dead_channels._checked_kernel.__wrapped__(CPU, torch.half), None),
        ("sddmm", lambda: values._checked("sddmm", "SDDMM", torch.half, CPU, True), None),
        (
            "split_attention",
            lambda: decode_attention._checked_kernel.__wrapped__(CPU, torch.half, 1, 8, 8),
            decode_attention.reference,
        ),
        (
            "plain",
            lambda: type(dispatch._plain_kernel(torch.ones(2, 2), Target(CPU, torch.float, None))),
            DenseKernel,
        ),
    ],
)
def test_an_optional_kernel_that_cannot_be_imported_gives_way(module, load, instead, monkeypatch):
    monkeypatch.setitem(sys.modules, f"sonic.kernels.gemm.portable.{module}", None)
    with pytest.warns(sonic.SonicWarning, match="kernel needs Triton 3.6 .* Doing without it"):
        assert load() is instead
