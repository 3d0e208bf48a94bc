"""Sonic plans a sparse matmul for a machine's topology, and runs it.

Names are imported on first use, so planning from a shape never pays for importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

_HOMES = {
    "Codec": "sonic.codec.codec",
    "CompressedTensor": "sonic.codec.tensor",
    "Machine": "sonic.topologies.machine",
    "ModelPlan": "sonic.planner.models.plan",
    "Mosaic": "sonic.kernels.mosaic",
    "Plan": "sonic.planner.plan",
    "SonicError": "sonic.core.errors",
    "SonicWarning": "sonic.core.errors",
    "Workload": "sonic.planner.workload",
    "attention": "sonic.kernels.attending",
    "build": "sonic.runtime.builder",
    "load_matrix": "sonic.readers.matrix",
    "open_matrix": "sonic.readers.matrix_file",
    "optimize": "sonic.models.optimizing",
    "pack": "sonic.kernels.mosaic",
    "plan": "sonic.planning",
    "prune": "sonic.pruning",
    "prune_": "sonic.models.pruning",
    "run": "sonic.runtime.runner",
    "save": "sonic.models.stored.saving",
    "save_html": "sonic.showing",
    "save_trace": "sonic.reports.trace",
    "tune": "sonic.measure.tuning",
    "whatif": "sonic.sweeping",
}

__all__ = list(_HOMES)

if TYPE_CHECKING:
    from sonic.codec.codec import Codec as Codec
    from sonic.codec.tensor import CompressedTensor as CompressedTensor
    from sonic.core.errors import SonicError as SonicError
    from sonic.core.errors import SonicWarning as SonicWarning
    from sonic.kernels.attending import attention as attention
    from sonic.kernels.mosaic import Mosaic as Mosaic
    from sonic.kernels.mosaic import pack as pack
    from sonic.measure.tuning import tune as tune
    from sonic.models.optimizing import optimize as optimize
    from sonic.models.pruning import prune_ as prune_
    from sonic.models.stored.saving import save as save
    from sonic.planner.models.plan import ModelPlan as ModelPlan
    from sonic.planner.plan import Plan as Plan
    from sonic.planner.workload import Workload as Workload
    from sonic.planning import plan as plan
    from sonic.pruning import prune as prune
    from sonic.readers.matrix import load_matrix as load_matrix
    from sonic.readers.matrix_file import open_matrix as open_matrix
    from sonic.reports.trace import save_trace as save_trace
    from sonic.runtime.builder import build as build
    from sonic.runtime.runner import run as run
    from sonic.showing import save_html as save_html
    from sonic.sweeping import whatif as whatif
    from sonic.topologies.machine import Machine as Machine
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'sonic' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(_HOMES[name]), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
