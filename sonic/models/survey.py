"""Verifies a model before anything is rewritten: all that its values and its graph show."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from sonic.core.dtypes import DType
from sonic.core.sparsity import Sparsity
from sonic.models.findings import Findings, inspect_layer, violation_of
from sonic.models.propagation import NotExportable, dead_inputs, has_dead_features
from sonic.models.shedding import census_after, worthwhile
from sonic.models.sites import Site
from sonic.models.understudy import Inputs
from sonic.models.values import Values
from sonic.planner.models.workload import Layer, ModelWorkload, Violation


@dataclass(frozen=True)
class Survey:
    sites: dict[str, Site]
    values: Values
    device: torch.device
    findings: dict[str, Findings]
    violations: dict[str, Violation | None]
    dead_inputs: dict[str, Tensor]
    notes: list[str]

    @classmethod
    def take(
        cls,
        sites: Sequence[Site],
        values: Values,
        declared: Mapping[str, Sparsity],
        device: torch.device,
    ) -> "Survey":
        """One weight is on `device` at a time. What `sonic.save` recorded is not found again."""
        survey = cls({site.name: site for site in sites}, values, device, {}, {}, {}, [])
        for site in sites:
            saved, pattern = values.saved(site), declared.get(site.name)
            weight = None if saved and pattern is None else values.whole(site).to(device)
            if saved is None:
                assert weight is not None
                survey.findings[site.name] = inspect_layer(weight)
                survey.dead_inputs[site.name] = torch.zeros(site.shape[1], dtype=torch.bool)
            else:
                survey.findings[site.name] = saved.findings.in_dtype(DType.parse(site.stored.dtype))
                survey.dead_inputs[site.name] = saved.dead_inputs
            survey.violations[site.name] = None if weight is None else violation_of(weight, pattern)
        return survey

    def follow_zeros(self, model: nn.Module, outline: ModelWorkload, inputs: Inputs | None) -> None:
        sites = list(self.sites.values())
        if not has_dead_features(model, sites, self.findings):
            return
        if inputs is not None:
            try:
                free = [self.sites[one.name] for one in outline.layers if not one.untouchable]
                found = dead_inputs(model, free, self.findings, self.values.whole, inputs)
                self.dead_inputs.update(found)
            except NotExportable as reason:
                self.notes.append(
                    f"Dead features were not followed, as the model cannot be exported ({reason})."
                )
        elif not any(map(self.values.saved, sites)):
            self.notes.append("Some features are dead. Give example_inputs to have them followed.")

    def workload(self, outline: ModelWorkload, *, force: bool) -> ModelWorkload:
        filled = outline.mapped(lambda layer: self._layer(layer, force))
        return replace(filled, notes=(*outline.notes, *self.notes))

    def _layer(self, layer: Layer, force: bool) -> Layer:
        site, findings = self.sites[layer.name], self.findings[layer.name]
        dead, violation = self.dead_inputs[layer.name], self.violations[layer.name]
        reductions = [] if layer.untouchable or violation else list(worthwhile(findings, dead))
        weight = self.values.whole(site).to(self.device) if reductions else torch.empty(0)
        packed = self.values.is_packed(site) if self.values.saved(site) else None
        return replace(
            findings.applied_to(layer),
            violation=violation,
            packed=True if force and (findings.pattern != "dense" or reductions) else packed,
            reductions=tuple((r, census_after(weight, findings, dead, r)) for r in reductions),
            dead_inputs=int(dead.sum()),
        )
