"""What `sonic.optimize` did, as a table and as JSON."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sonic.core.files import write_atomically
from sonic.core.json_files import CHECKSUM
from sonic.planner.explain.model import footnotes, headline, layers_table
from sonic.planner.ir.model_plan import LayerPlan, ModelPlan

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, repr=False)
class Report:
    """The plan that `sonic.optimize` carried out, and where and how the model now runs."""

    plan: ModelPlan
    device: "torch.device"
    """Where the model now is, and where its inputs must be."""
    kernels: Mapping[str, str]
    """The code path of each rewritten layer."""
    emulated: bool
    """Whether shards that were planned for several PEs run in turn on one."""
    relative_error: float | None = None
    """The error of the outputs after against those before. None without `example_inputs`."""
    allowed_error: float | None = None
    """How much of that error rounding can explain."""

    def __repr__(self) -> str:
        return self.table(merged=True)

    def __str__(self) -> str:
        return self.table()

    @property
    def layers(self) -> tuple[LayerPlan, ...]:
        return self.plan.layers

    def table(self, *, merged: bool = False) -> str:
        """Returns the report as text. If `merged`, layers that differ by a number share a row."""
        paths = ", ".join(sorted(set(self.kernels.values()))) or "none"
        lines = [f"It runs on {self.device}{', emulated' * self.emulated}. Kernels: {paths}."]
        if self.relative_error is not None:
            lines.append(
                f"Outputs on the example differ by {self.relative_error:.2g}, "
                f"and rounding explains {self.allowed_error:.2g}."
            )
        top = "\n".join([headline(self.plan), *lines])
        return "\n\n".join([top, layers_table(self.layers, merged=merged), footnotes(self.plan)])

    def to_dict(self) -> dict[str, Any]:
        data = self.plan.to_dict()
        del data[CHECKSUM]
        return data | {
            "kind": "report",
            "device": str(self.device),
            "emulated": self.emulated,
            "relative_error": _finite(self.relative_error),
            "allowed_error": _finite(self.allowed_error),
            "layers": [one | {"kernel": self.kernels.get(one["name"])} for one in data["layers"]],
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1, allow_nan=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(path, self.to_json() + "\n")


def _finite(error: float | None) -> float | None:
    """Returns None for an infinite error, which JSON cannot hold."""
    return error if error is not None and math.isfinite(error) else None
