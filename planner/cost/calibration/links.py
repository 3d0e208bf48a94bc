"""Fits the protocols of links to the measured times of collectives, from the inside out.

Times of one group cannot tell a start-up from a sum of hops, and say nothing of sizes that they
lack. So each figure is also drawn towards what is typical of its kind of link.
"""

import math
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sonic.core.census import Floats
from sonic.planner.cost.accuracy import typical_error
from sonic.planner.cost.calibration.measurements import (
    MAX_LOG_FACTOR,
    CollectiveTimes,
    poor_fit,
    relative_errors,
    robust_residuals,
    stated_error,
)
from sonic.planner.cost.collectives.algorithms import LL, SIMPLE
from sonic.planner.cost.collectives.protocols import protocols_of, typical_protocols
from sonic.planner.ir.steps import Op
from sonic.topologies.network.routes import Route
from sonic.topologies.network.traffic import Crossing
from sonic.topologies.tree import (
    Link,
    LinkCalibration,
    LinkKind,
    Module,
    NcclProtocol,
    NcclProtocols,
)

_CLEARLY_SLOWER_RATIO = 0.8
"""An inner link is a route's bottleneck if it has under this share of the outermost's rate."""
_CLEARLY_BETTER_RATIO = 0.95
"""A fit without NVLS is preferred if it has under this share of the cost of the fit with it."""
_MAX_SPURIOUS_EFFICIENCY = 1.1
"""An efficiency above this is no artefact of the fit: the link is faster than its file says."""
_MAX_RING_EFFICIENCY = 0.9
"""No ring gets more of NVLink. One that seems to was summed in the switch, or copied less."""
_QUICKER_LOCAL_COPIES = (0.75, 0.5, 0.25, 0.0)
"""The shares of the typical local copy that are tried, in turn, where the times rule it out."""
_LATENCY_BOUND_BYTES = 1 << 16
"""A collective of at most this size shows a link's latency."""
_BANDWIDTH_BOUND_BYTES = 1 << 24
"""A collective of at least this size shows a link's bandwidth, if it also lasts long enough."""
_BANDWIDTH_BOUND_S = 4e-4
"""A collective that lasts this long takes about ten times as long as Simple's start."""
_FAR_BANDWIDTH_FACTOR = 1.9
"""A fit is far from the datasheet if large collectives differ by more than this factor.

A link at half its rate is beyond it, and the planner benchmark's logs are within 1.7.
"""
_FAR_LATENCY_FACTOR = 4.0
"""A fit is far from the datasheet if small collectives differ by more than this factor.

Launching from one thread costs up to 3.
"""
_MOST_FITTED_POINTS = 800
"""A fit predicts each point some hundred times, so any more are summarised by their medians."""
_BINS_PER_OCTAVE = 2
"""The sizes that share a median lie in one such part of a doubling."""
_FIGURES = len(NcclProtocol._fields)
"""The figures that are fitted for each protocol."""
_HOP = 1
"""The index of `hop_latencies` among the figures of an `NcclProtocol`."""
_EFFICIENCY = 2
"""The index of `efficiency` among the figures of an `NcclProtocol`."""


class LinkId(NamedTuple):
    """Identifies a link by the name of its module and its path there."""

    module: str
    path: str

    @classmethod
    def of(cls, crossing: Crossing) -> "LinkId":
        return cls(crossing.module, crossing.link.path)


class FitStage(NamedTuple):
    """Some links that are fitted together, and the measurements that they are fitted to."""

    links: Mapping[LinkId, Link]
    measured: Sequence[CollectiveTimes]


def fit_stages(root: Module, measured: Sequence[CollectiveTimes]) -> Iterator[FitStage]:
    """Yields the stages from the inside out, so that a network cannot bend a node's figures.

    A stage fits the outermost link that its collectives cross, and any slower one inside that is
    still unmeasured. The other links hardly show in the times.
    """
    depths = {module.name: depth for depth, module in enumerate(root.modules)}
    reaching: dict[LinkId, list[CollectiveTimes]] = {}
    for times in measured:
        last = max((route[-1] for route in times.routes(root)), key=lambda c: depths[c.module])
        reaching.setdefault(LinkId.of(last), []).append(times)
    done: set[LinkId] = set()
    for link_id in sorted(reaching, key=lambda link_id: depths[link_id.module]):
        links: dict[LinkId, Link] = {}
        for route in (route for times in reaching[link_id] for route in times.routes(root)):
            slowest = _bottleneck(route)
            if LinkId.of(slowest) not in done and not slowest.link.calibration:
                links[LinkId.of(slowest)] = slowest.link
            if LinkId.of(route[-1]) == link_id:
                links[link_id] = route[-1].link
        done.update(links)
        yield FitStage(links, reaching[link_id])


def _bottleneck(route: Route) -> Crossing:
    """Returns the outermost level of a route, unless one inside it is clearly slower."""
    slowest = min(route, key=_simple_bytes_per_s)
    clearly = _simple_bytes_per_s(slowest) < _CLEARLY_SLOWER_RATIO * _simple_bytes_per_s(route[-1])
    return slowest if clearly else route[-1]


def _simple_bytes_per_s(crossing: Crossing) -> float:
    return crossing.bytes_per_s * protocols_of(crossing.link).bulk.efficiency


class _Prior(NamedTuple):
    """How a fit is drawn towards the typical protocols."""

    weights: tuple[float, float, float, float]
    """The weights of the pull on the start, the hop latency, the efficiency and the gap."""
    ll_hop_factor: float = 1.0
    """The factor on the typical hop latency of the LL protocol."""


_IN_ONE_LEVEL = _Prior(weights=(0.22, 0.38, 0.3, 0.3))
"""The prior for links inside a node, and between CPUs."""
_BETWEEN_NODES = _Prior(weights=(3.0, 0.2, 0.3, 0.2))
"""The prior for a network of GPUs. Every launch is alike, so any further delay is in the hops."""
_FROM_ONE_THREAD = _Prior(weights=(0.05, 2.0, 0.3, 0.3), ll_hop_factor=0.1)
"""The prior where one thread drives all GPUs, and launches the next during the hops."""


class Departure(NamedTuple):
    """How far a fit lies from the datasheet, for either small or large collectives."""

    ratio: float
    """The fitted time over the time that the datasheet's figures give."""
    is_large: bool

    @property
    def factor(self) -> float:
        return max(self.ratio, 1 / self.ratio)

    @property
    def is_far(self) -> bool:
        return self.factor > (_FAR_BANDWIDTH_FACTOR if self.is_large else _FAR_LATENCY_FACTOR)


@dataclass(frozen=True)
class LinkFit:
    """What a fit found for one link."""

    protocols: NcclProtocols
    """The fitted protocols. An efficiency above 1 means that the link is faster than described."""
    local_copy_scale: float = 1.0
    """The time that a PE took to copy its own share, over the typical time."""
    rings_only: bool = False
    """Whether the times show that a switch which could run NVLS did not."""
    error: float = 0.0
    """The relative error that the calibration states."""
    departure: Departure | None = None
    """The fit's departure from the datasheet, if it is so far that it may be of another link."""
    in_doubt: bool = False
    """Whether the measurements or the fit are suspect, so that `error` is not the fit's own."""

    @property
    def bandwidth_scale(self) -> float:
        """How many times its datasheet rate the link carried, or 1 if it carried less."""
        return max(1.0, self.protocols.bulk.efficiency)


Fits = Mapping[LinkId, LinkFit]
Routed = Sequence[tuple[CollectiveTimes, tuple[Route, ...]]]
"""Pairs each series of times with the routes of its groups."""


def fit_links(root: Module, stage: FitStage, fitted: Fits) -> Fits:
    """Fits the links of one stage, while those `fitted` in earlier stages stay fixed.

    Where a switch could sum, the fit is tried without NVLS too, since the run may not have used it.
    Only an all-reduce that shows the bandwidth can tell.
    """
    routed = [(times, times.routes(root)) for times in stage.measured]
    crossings = (crossing for _, found in routed for route in found for crossing in route)
    may_sum = {LinkId.of(c) for c in crossings if c.reduces and c.link.in_switch_reduction is None}
    summary = _summarised(routed)
    problem = _LeastSquares(stage.links, summary, fitted, _prior(root, stage))
    cost, fits = problem.solve()
    sums = (times for times in stage.measured if times.op is Op.ALL_REDUCE)
    if may_sum & set(stage.links) and any(_shows_bandwidth(times).any() for times in sums):
        ring_cost, ring_fits = replace(problem, rings_only=may_sum).solve()
        is_plausible = _best_efficiency(ring_fits) < _MAX_RING_EFFICIENCY
        if is_plausible and ring_cost < _CLEARLY_BETTER_RATIO * cost:
            fits = ring_fits
    after = {**fitted, **fits}
    predictions = [(_predicted(times, found, after), times) for times, found in routed]
    error = stated_error([relative_errors(own, times) for own, times in predictions])
    in_doubt = any(times.in_doubt or poor_fit(own, times) for own, times in predictions)
    # The typical protocols are NCCL's, so a link between CPUs has no nominal time to depart from.
    departures = list(_departures(summary, fitted, after)) if root.devices[0].kind == "gpu" else []
    return {
        link_id: _judged(
            replace(fit, error=error, in_doubt=in_doubt), stage.links[link_id], stage, departures
        )
        for link_id, fit in fits.items()
    }


def _summarised(routed: Routed) -> Routed:
    """Returns few enough points to fit. The fit's error is still taken over all of them.

    Sweeps of one collective on the same routes are pooled, and like sizes give their median. If
    too many sweeps remain, an even sample of them is kept.
    """
    if sum(len(times.nbytes) for times, _ in routed) <= _MOST_FITTED_POINTS:
        return routed
    pools: dict[tuple[Op, int, tuple[Route, ...]], list[CollectiveTimes]] = {}
    for times, found in routed:
        pools.setdefault((times.op, times.members, found), []).append(times)
    medians = [(_medians(pool), found) for (_, _, found), pool in pools.items()]
    medians.sort(key=lambda pair: (pair[0].op, pair[0].members))
    points = sum(len(times.nbytes) for times, _ in medians)
    return medians[:: math.ceil(points / _MOST_FITTED_POINTS)]


def _medians(pool: Sequence[CollectiveTimes]) -> CollectiveTimes:
    """Returns one sweep with the median size and time of each bin of sizes in several."""
    nbytes = np.concatenate([times.nbytes for times in pool])
    seconds = np.concatenate([times.seconds for times in pool])
    bins = np.round(np.log2(nbytes) * _BINS_PER_OCTAVE)
    members = [bins == each for each in np.unique(bins)]
    return replace(
        pool[0],
        nbytes=tuple(int(np.median(nbytes[inside])) for inside in members),
        seconds=tuple(float(np.median(seconds[inside])) for inside in members),
    )


def _departures(routed: Routed, before: Fits, after: Fits) -> Iterator[Departure]:
    """Yields how far a fit moved the sweeps' smallest and largest collectives, in the median."""
    ratios: dict[bool, list[float]] = {}
    for times, found in routed:
        moved = _predicted(times, found, after) / _predicted(times, found, before)
        for index in (np.argmin(times.nbytes), np.argmax(times.nbytes)):
            is_large = times.nbytes[index] >= _BANDWIDTH_BOUND_BYTES
            ratios.setdefault(is_large, []).append(float(moved[index]))
    for is_large, own in ratios.items():
        yield Departure(statistics.median(own), is_large)


def _judged(fit: LinkFit, link: Link, stage: FitStage, departures: Sequence[Departure]) -> LinkFit:
    """Widens a fit's error wherever agreeing with the measurements does not show that it is right.

    Suspect or scant measurements leave the link its typical error. A bandwidth that is far from the
    datasheet's gets an error that spans both, since either may be the wrong one.
    """
    far = [one for one in departures if one.is_far]
    departure = max(far, key=lambda one: one.factor, default=None)
    in_doubt = fit.in_doubt or bool(far) or fit.bandwidth_scale > 1
    errors = [fit.error, *(one.factor - 1 for one in far if one.is_large)]
    if in_doubt or not _spans_all_sizes(stage.measured):
        errors.append(typical_error(link))
    return replace(fit, error=max(errors), departure=departure, in_doubt=in_doubt)


def _spans_all_sizes(measured: Sequence[CollectiveTimes]) -> bool:
    """Tells whether there are sizes that show the latency, the bandwidth, and what lies between."""
    sizes = np.concatenate([times.nbytes for times in measured])
    is_small = sizes <= _LATENCY_BOUND_BYTES
    is_large = np.concatenate(list(map(_shows_bandwidth, measured)))
    return bool(is_small.any() and is_large.any() and not (is_small | is_large).all())


def _shows_bandwidth(times: CollectiveTimes) -> NDArray[np.bool_]:
    """Tells for each size whether its time is almost all transfer."""
    is_large = np.greater_equal(times.nbytes, _BANDWIDTH_BOUND_BYTES)
    return is_large & np.greater_equal(times.seconds, _BANDWIDTH_BOUND_S)


def _best_efficiency(fits: Fits) -> float:
    return max(fit.protocols[SIMPLE].efficiency for fit in fits.values())


def _prior(root: Module, stage: FitStage) -> _Prior:
    """Chooses the prior that suits a stage's links, and how its collectives were launched."""
    on_network = any(link.kind is LinkKind.NETWORK for link in stage.links.values())
    if on_network and root.devices[0].kind == "gpu":
        return _BETWEEN_NODES
    return _FROM_ONE_THREAD if all(times.one_thread for times in stage.measured) else _IN_ONE_LEVEL


@dataclass(frozen=True)
class _LeastSquares:
    """The least-squares problem of one stage.

    Its unknowns are the logarithms of factors on the typical figures, indexed by link, protocol and
    figure.
    """

    links: Mapping[LinkId, Link]
    routed: Routed
    fitted: Fits
    prior: _Prior
    rings_only: Collection[LinkId] = ()
    local_copy_scale: float = 1.0

    def solve(self) -> tuple[float, Fits]:
        """Returns the cost and the fits. An efficiency above 1 stays only if nothing else fits.

        The local copy is up to a third of a pair's time on NVLink, so a quicker one may be the
        cause. Otherwise it stays typical, which predicts unmeasured collectives better than a fit.
        """
        cost, fits = self._solve(max_efficiency=math.inf)
        if _best_efficiency(fits) <= 1:
            return cost, fits
        if all(link.kind is LinkKind.NVLINK for link in self.links.values()):
            for scale in _QUICKER_LOCAL_COPIES:
                own_cost, own_fits = replace(self, local_copy_scale=scale)._solve(math.inf)
                if own_cost < cost and _best_efficiency(own_fits) < _MAX_RING_EFFICIENCY:
                    return own_cost, own_fits
        if _best_efficiency(fits) < _MAX_SPURIOUS_EFFICIENCY:
            return self._solve(max_efficiency=1)
        return cost, fits

    def _solve(self, max_efficiency: float) -> tuple[float, Fits]:
        from scipy.optimize import least_squares

        def each(log_factors: Floats) -> Floats:
            return self._residuals(log_factors, max_efficiency)

        def together(factors: Floats) -> Floats:
            return each(_for_every_protocol(factors))

        # The least of several lines has local minima. Moving all protocols together avoids most.
        bounds = -MAX_LOG_FACTOR, MAX_LOG_FACTOR
        rough = least_squares(
            together, np.zeros(_FIGURES * len(self.links)), bounds=bounds, max_nfev=30
        )
        start = _for_every_protocol(rough.x)
        fine = least_squares(each, start, bounds=bounds, ftol=1e-4, max_nfev=40)
        return float(fine.cost), self._fits(fine.x, max_efficiency)

    def _residuals(self, log_factors: Floats, max_efficiency: float) -> Floats:
        fits = {**self.fitted, **self._fits(log_factors, max_efficiency)}
        misfits = [
            robust_residuals(_predicted(times, found, fits), times) for times, found in self.routed
        ]
        return np.concatenate(
            [*misfits, (log_factors.reshape(-1, _FIGURES) * self.prior.weights).ravel()]
        )

    def _fits(self, log_factors: Floats, max_efficiency: float) -> Fits:
        factors = np.exp(log_factors).reshape(-1, 3, _FIGURES)
        factors[:, LL, _HOP] *= self.prior.ll_hop_factor
        return {
            link_id: LinkFit(
                _scaled(link, own, max_efficiency),
                self.local_copy_scale,
                link_id in self.rings_only,
            )
            for (link_id, link), own in zip(self.links.items(), factors, strict=True)
        }


def _for_every_protocol(factors: Floats) -> Floats:
    """Gives each link's factors to all its protocols.

    The efficiencies of LL and LL128 get none, since they already follow that of Simple.
    """
    log_factors = np.repeat(factors.reshape(-1, 1, _FIGURES), 3, axis=1)
    log_factors[:, :SIMPLE, _EFFICIENCY] = 0
    return log_factors.ravel()


def _scaled(link: Link, factors: Floats, max_efficiency: float) -> NcclProtocols:
    """Scales a link's typical protocols, such that none carries more than Simple."""
    figures = np.array(typical_protocols(link)) * factors
    figures[:SIMPLE, _EFFICIENCY] *= factors[SIMPLE, _EFFICIENCY]
    ceiling = min(figures[SIMPLE, _EFFICIENCY], max_efficiency)
    figures[:, _EFFICIENCY] = np.minimum(figures[:, _EFFICIENCY], ceiling)
    return NcclProtocols(*map(NcclProtocol._make, figures.tolist()))


def _predicted(times: CollectiveTimes, found: tuple[Route, ...], fits: Fits) -> Floats:
    """Predicts the seconds of each size, as if the routes' links had these fits."""

    def refitted(crossing: Crossing) -> Crossing:
        fit = fits.get(LinkId.of(crossing))
        if fit is None:
            return crossing
        calibration = LinkCalibration(fit.protocols, fit.error, fit.local_copy_scale)
        link = replace(crossing.link, calibration=calibration)
        return replace(crossing, link=link, reduces=crossing.reduces and not fit.rings_only)

    return times.predicted_on(tuple(tuple(map(refitted, route)) for route in found))
