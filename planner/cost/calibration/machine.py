"""Fits a machine to measurements, and adds the fit to the `calibration` section of its file."""

import statistics
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from sonic.core.errors import SonicError, SonicWarning
from sonic.planner.cost.calibration.devices import DeviceFit, fit_device
from sonic.planner.cost.calibration.links import FitStage, LinkFit, LinkId, fit_links, fit_stages
from sonic.planner.cost.calibration.measurements import (
    CollectiveTimes,
    MatmulTimes,
    Times,
    median_error,
    poor_fit,
)
from sonic.planner.cost.collectives.protocols import PROTOCOL_NAMES, typical_protocols
from sonic.topologies.definition import Definition, define
from sonic.topologies.language.calibration import entry_name
from sonic.topologies.language.document import parse_document
from sonic.topologies.language.flatten import flatten
from sonic.topologies.language.schema import least_version
from sonic.topologies.language.yaml_text import (
    Entry,
    with_calibration,
    with_least_version,
    with_relocated_paths,
)
from sonic.topologies.machine import Machine
from sonic.topologies.tree import Module


class SeriesError(NamedTuple):
    """The median relative error on one series of times, before and after calibration."""

    times: Times
    before: float
    after: float


@dataclass(frozen=True)
class CalibrationResult:
    """A calibrated machine file, and how well it predicts the measurements."""

    text: str
    machine: Machine
    """The machine as it is read back from `text`."""
    fitted: tuple[str, ...]
    """The names of the PEs and links that have a new entry."""
    scores: tuple[SeriesError, ...]
    notes: tuple[str, ...]
    """Warnings for the user about what the fit found."""
    in_doubt: Mapping[str, float]
    """The stated error of each link whose measurements or fit are suspect, by its name."""

    @property
    def error_before(self) -> float:
        return statistics.median(score.before for score in self.scores)

    @property
    def error_after(self) -> float:
        return statistics.median(score.after for score in self.scores)


def calibrate(machine: Machine, measured: Sequence[Times], out: Path) -> CalibrationResult:
    """Fits a machine to measurements, and returns the text of its file with the fit added.

    Nothing is written. `out` is where the text will be kept, which its relative paths start from.
    """
    root = machine.root
    text = _text_for(machine, out)
    matmuls: dict[str, list[MatmulTimes]] = {}
    for times in measured:
        if isinstance(times, MatmulTimes):
            matmuls.setdefault(entry_name(root, root.device_at(times.pe).name), []).append(times)
    collectives = [times for times in measured if isinstance(times, CollectiveTimes)]
    stages = list(fit_stages(root, collectives))
    names = {link_id: _entry_name(root, link_id) for stage in stages for link_id in stage.links}

    # New entries replace earlier ones, so the fit starts from the machine without those.
    text = _with_neutral_entries(text, matmuls, stages, names)
    datasheet = _read(text, out).root
    for name, own in matmuls.items():
        entry = _device_entry(fit_device(datasheet.device_at(own[0].pe), own))
        text = with_calibration(text, name, entry, _origin(own))
    fits: dict[LinkId, LinkFit] = {}
    for stage in stages:
        for link_id, fit in fit_links(datasheet, stage, fits).items():
            fits[link_id] = fit
            text = with_calibration(text, names[link_id], _link_entry(fit), _origin(stage.measured))

    entries = {names[link_id]: _link_entry(fit) for link_id, fit in fits.items()}
    text = with_least_version(text, least_version({"calibration": entries}))
    fitted = Machine(_read(text, out))
    after = [(times.predicted(fitted.root), times) for times in measured]
    scores = tuple(
        SeriesError(times, median_error(times.predicted(root), times), median_error(own, times))
        for own, times in after
    )
    notes = [note for link_id, fit in fits.items() for note in _link_notes(names[link_id], fit)]
    poor = (poor_fit(own, times) for own, times in after if isinstance(times, CollectiveTimes))
    notes += dict.fromkeys(filter(None, poor))
    in_doubt = {names[link]: _rounded(fit.error) for link, fit in fits.items() if fit.in_doubt}
    result = CalibrationResult(text, fitted, (*matmuls, *entries), scores, tuple(notes), in_doubt)
    if result.error_after <= result.error_before:
        return result
    worse = (
        "The median error rose: the fit gave up some accuracy on most sweeps to gain on the worst. "
        "Leave out logs of collectives that you do not need, or keep the machine as it was."
    )
    return replace(result, notes=(*notes, worse))


def _entry_name(root: Module, link_id: LinkId) -> str:
    return f"{entry_name(root, link_id.module)}.{link_id.path}"


def _with_neutral_entries(
    text: str, pes: Iterable[str], stages: Sequence[FitStage], names: Mapping[LinkId, str]
) -> str:
    """Gives the PEs and links that will be fitted entries that change none of their figures."""
    for name in pes:
        text = with_calibration(text, name, {"error": 0}, "nothing")
    for stage in stages:
        for link_id, link in stage.links.items():
            entry = _link_entry(LinkFit(typical_protocols(link)))
            text = with_calibration(text, names[link_id], entry, "nothing")
    return text


def _text_for(machine: Machine, out: Path) -> str:
    """Returns the text of a machine's file, with its paths made relative to `out`."""
    document = machine.definition.source.document
    text = document.text
    if document.path is not None:
        text = with_relocated_paths(text, document.path.parent, out.resolve().parent)
    if machine.selection or not text or flatten(_read(text, out).root) != flatten(machine.root):
        raise SonicError(
            f"{machine.name} would be another machine in {out}. Calibrate a machine as its file "
            "describes it, and write the result beside that file."
        )
    return text


def _read(text: str, out: Path) -> Definition:
    # Whatever the file deserves a warning for, it got one when it was first read.
    with warnings.catch_warnings(action="ignore", category=SonicWarning):
        return define(replace(parse_document(text, str(out)), path=out.resolve()))


def _origin(measured: Sequence[Times]) -> str:
    """Lists the file names that some measurements came from."""
    return ", ".join(dict.fromkeys(Path(times.source).name for times in measured))


def _link_notes(name: str, fit: LinkFit) -> Iterator[str]:
    if fit.bandwidth_scale > 1:
        yield (
            f"{name} carried {fit.bandwidth_scale:.2g} times what its figures allow, so its "
            "bandwidth is scaled by that. Check its bandwidth and ports, and that this is the "
            "machine measured."
        )
    if fit.local_copy_scale != 1:
        yield (
            f"{name} was too fast for the usual time that a PE takes to copy its own share, so "
            f"{fit.local_copy_scale:.0%} of that is assumed. If its bandwidth is higher than the "
            "machine's file says, correct that and calibrate again."
        )
    if fit.rings_only:
        yield f"{name} shows no reduction in its switch, so none is assumed."
    if fit.departure and (fit.departure.ratio > 1 or fit.bandwidth_scale == 1):
        size, figure = ("large", "bandwidth") if fit.departure.is_large else ("small", "latency")
        yield (
            f"{size} collectives on {name} are {fit.departure.factor:.1f} times "
            f"{'slower' if fit.departure.ratio > 1 else 'faster'} than its figures give, so the "
            "times may be of another link or machine. If they are not, correct its "
            f"{figure} in the machine's file, and calibrate again."
        )


def _link_entry(fit: LinkFit) -> Entry:
    """Returns a link's fit as an entry of a machine file's `calibration` section."""
    entry: dict[str, object] = {"error": _rounded(fit.error)}
    if fit.bandwidth_scale > 1:
        entry["bandwidth_scale"] = _rounded(fit.bandwidth_scale)
    if fit.rings_only:
        entry["in_switch_reduction"] = False
    if fit.local_copy_scale != 1:
        entry["local_copy_scale"] = fit.local_copy_scale
    for name, protocol in zip(PROTOCOL_NAMES, fit.protocols, strict=True):
        figures = {
            "start": f"{_rounded(protocol.start_s * 1e6):g} us",
            "hop_latencies": _rounded(protocol.hop_latencies),
            "efficiency": _rounded(protocol.efficiency / fit.bandwidth_scale),
        }
        if protocol.gap_latencies:
            figures["gap_latencies"] = _rounded(protocol.gap_latencies)
        entry[name] = figures
    return entry


def _device_entry(fit: DeviceFit) -> Entry:
    """Returns a PE's fit as an entry of a machine file's `calibration` section."""
    return {
        "error": _rounded(fit.error),
        "bandwidth_scale": _rounded(fit.bandwidth),
        "compute_scale": {dtype.value: _rounded(scale) for dtype, scale in fit.compute.items()},
        "launch_scale": _rounded(fit.launch),
    }


def _rounded(number: float) -> float:
    """Rounds to the three significant digits that a measurement bears."""
    return float(f"{number:.3g}")
