"""The one sentence that answers a question, and one for each flip."""

from collections import Counter
from collections.abc import Sequence

from sonic.core.formatting import counted, format_seconds
from sonic.planner.whatif.bottlenecks import NOTICEABLE, Gain
from sonic.planner.whatif.comparing import Contest, grouped
from sonic.planner.whatif.failures import Failure
from sonic.planner.whatif.findings import Findings
from sonic.planner.whatif.flips import Decision, Flip
from sonic.planner.whatif.points import Point, described, noun_of, strategy_of
from sonic.planner.whatif.variables import Variable
from sonic.topologies.language.units import Quantity

_AS_GOOD = 1.05
_MOST_NAMED = 3
_CLAIMS = {
    Decision.DEADLINE: "the deadline is met",
    Decision.SHARDING: "sharding wins",
    Decision.FIT: "it fits",
}


def conclusion(findings: Findings) -> str:
    if findings.failures:
        return _of_failure(findings)
    if not any(point.plan for point in findings.points):
        cures = [gain.path for gain in findings.bottlenecks if gain.makes_it_fit]
        cure = f", but it would with twice the {' or '.join(cures)}" if cures else ""
        return f"Nothing fits{' at any point' * (len(findings.points) > 1)}{cure}."
    if findings.question.deadline is not None and (sentence := _of_deadline(findings)):
        return sentence
    if len(findings.question.machines) > 1:
        return _of_machines(findings)
    if findings.variables:
        return _of_sweep(findings)
    return _of_bottleneck(findings.bottlenecks) or f"It takes {_outcome(findings.points[0])}."


def flip_sentence(flip: Flip, findings: Findings) -> str:
    path, low, high = flip.variable.path, flip.low.label, flip.high.label
    claim, rises = _CLAIMS.get(flip.decision, ""), flip.below is not True
    if flip.decision is Decision.MACHINE:
        claim = f"the lowest predicted time passes from {flip.below} to {flip.above}"
    elif flip.decision is Decision.PES:
        claim = f"the best plan goes from {flip.below} to {flip.above} PEs"
    if not flip.is_narrowed:
        side = "" if flip.decision not in _CLAIMS else "from " if rises else "up to "
        where = f"{side}somewhere between {path} {low} and {high}"
    elif flip.decision not in _CLAIMS:
        where = f"at {path} {high}"
    elif flip.decision is Decision.SHARDING:
        where = f"above {path} {low}" if rises else f"below {path} {high}"
    else:
        where = f"from {path} {high} up" if rises else f"up to {path} {low}"
    machine = f"on {flip.machine}" if flip.machine and len(findings.question.machines) > 1 else ""
    others = {v.path: flip.others[v.path] for v in findings.variables if v.path in flip.others}
    context = " ".join(filter(None, [machine, f"with {described(others)}" * bool(others)]))
    sentence = f"{context}, {claim} {where}." if context else f"{claim} {where}."
    return sentence[0].upper() + sentence[1:]


def _of_sweep(findings: Findings) -> str:
    points, [variable, *others] = findings.points, findings.variables
    if not others and variable.counts_parts:
        return _of_growth(points, variable)
    if findings.flips:
        return _first_flip(findings)
    if not others and variable.is_a_choice and variable.scale is None:
        return _of_contest(Contest.of(points), len(points), variable.path)
    ranked = Contest.of(points).ranked
    best, worst, joined = ranked[0], ranked[-1], "It"
    if len({point.pes for point in ranked}) == 1:
        extent = "throughout" if len(ranked) == len(points) else "wherever it fits"
        joined = f"It stays on {_pes(best)} {extent}, and"
    if _time(best) == _time(worst):
        return f"{joined} takes {_time(best)}."
    ends = (f"{_time(p)} at {_where(p, findings.variables)}" for p in (best, worst))
    return f"{joined} takes from {next(ends)} to {next(ends)}."


def _first_flip(findings: Findings) -> str:
    first = findings.flips[0]
    alike = sum(flip.decision is first.decision for flip in findings.flips)
    more = f" (one of {alike} such flips)" if alike > 1 else ""
    return f"{flip_sentence(first, findings)[:-1]}{more}."


def _of_growth(points: Sequence[Point], variable: Variable) -> str:
    def number(point: Point) -> float:
        return point.setting[variable.path].number or 0

    ranked = Contest.of(points).ranked
    good = [
        point for point in ranked if (point.seconds or 0) <= _AS_GOOD * (ranked[0].seconds or 0)
    ]
    enough, first = min(good, key=number), min(ranked, key=number)
    where = _where(enough, [variable])
    gain = "" if enough is first else f", against {_time(first)} at {_where(first, [variable])}"
    if enough is max(ranked, key=number):
        return f"It is fastest at {where}, the most that has a plan: {_outcome(enough)}{gain}."
    return f"More than {where} gains under 5%: it takes {_outcome(enough)}{gain}."


def _of_deadline(findings: Findings) -> str | None:
    deadline, points = format_seconds(findings.question.deadline or 0), findings.points
    if findings.flips and findings.flips[0].decision is Decision.DEADLINE:
        return _first_flip(findings).replace("he deadline", f"he deadline of {deadline}", 1)
    on_time = [point for point in points if point.meets_deadline]
    best = min(on_time, key=lambda p: (p.pes, p.seconds), default=Contest.of(points).ranked[0])
    where = f" ({_name(best, findings)})" if len(points) > 1 else ""
    if not on_time:
        return f"Nothing meets the deadline of {deadline}: the fastest takes {_time(best)}{where}."
    if len(points) == 1:
        return f"The deadline of {deadline} is met, in {_outcome(best)}."
    share = "all" if len(on_time) == len(points) else f"{len(on_time):,} of"
    return (
        f"The deadline of {deadline} is met at {share} {len(points):,} points, "
        f"on as few as {_pes(best)}{where}."
    )


def _of_machines(findings: Findings) -> str:
    groups = grouped(findings.points, [variable.path for variable in findings.variables])
    contests = [Contest.of(group) for group in groups]
    if len(contests) == 1:
        return _of_contest(contests[0], len(findings.points), None)
    wins = Counter(contest.winner.machine for contest in contests if contest.winner)
    ties = sum(len(contest.leaders) > 1 for contest in contests)
    if not wins:
        return "No machine wins: wherever something fits, the leaders' error ranges overlap."
    (name, most), *rest = wins.most_common()
    if most < len(contests):
        parts = [f"{name} wins at {most} of {len(contests)} settings"]
        parts += [f"{other} at {count}" for other, count in rest]
        return ", ".join(parts) + f"; at {ties} the error ranges overlap" * bool(ties) + "."
    leads = sorted(_lead(contest) for contest in contests if len(contest.ranked) > 1)
    span = " to ".join(dict.fromkeys(f"{lead:.1f}×" for lead in leads[:1] + leads[-1:]))
    return f"{name} wins at all {most} settings, " + (
        f"by {span}." if span else "as no other fits."
    )


def _of_contest(contest: Contest, entrants: int, path: str | None) -> str:
    def name(point: Point) -> str:
        return f"{path} {point.setting[path].label}" if path else point.machine

    if (winner := contest.winner) is None:
        named = [f"{name(point)} ({_time(point)})" for point in contest.leaders]
        if len(named) > _MOST_NAMED:
            named[_MOST_NAMED - 1 :] = [f"{len(named) - _MOST_NAMED + 1} more"]
        return f"No winner: the error ranges of {', '.join(named[:-1])} and {named[-1]} overlap."
    if len(contest.ranked) == 1:
        return f"Of the {entrants}, it fits only with {name(winner)}: {_outcome(winner)}."
    second = contest.ranked[1]
    return (
        f"{name(winner)} wins: {_time(winner)} on {_pes(winner)}, {_lead(contest):.1f}× as fast as "
        f"{name(second)} ({_time(second)})."
    )


def _of_bottleneck(gains: Sequence[Gain]) -> str | None:
    if not gains or (top := gains[0]).gain is None:
        return None
    if top.gain < NOTICEABLE:
        return f"No one figure holds it back: it takes {_outcome(top.before)}."
    verb = "halving" if top.figure.quantity is Quantity.TIME else "doubling"
    return (
        f"The bottleneck is {top.path}: {verb} it saves {top.gain:.0%}, "
        f"from {_time(top.before)} to {_time(top.after)}."
    )


def _of_failure(findings: Findings) -> str:
    def harm(failure: Failure) -> tuple[bool, float]:
        new_s, healthy_s = failure.new_seconds, failure.healthy.seconds
        return healthy_s is not None and new_s is None, (new_s or 0) / (healthy_s or 1)

    worst = max(findings.failures, key=harm)
    where = f" on {worst.healthy.machine}" * (len(findings.question.machines) > 1)
    start = f"{'At worst, with' if len(findings.failures) > 1 else 'With'} {worst.fault}{where}"
    if worst.healthy.plan is None:
        return "Nothing fits, even without a fault."
    old = (
        "cannot run" if worst.old_seconds is None else f"takes {format_seconds(worst.old_seconds)}"
    )
    new = f"a new one takes {_time(worst.replanned)}" if worst.new_seconds else "no new one fits"
    return f"{start}, the old plan {old} and {new}, against {_time(worst.healthy)} before."


def _lead(contest: Contest) -> float:
    first, second = (point.seconds or 1 for point in contest.ranked[:2])
    return second / first


def _name(point: Point, findings: Findings) -> str:
    machine = point.machine * (len(findings.question.machines) > 1)
    return ", ".join(filter(None, [machine, _where(point, findings.variables)]))


def _where(point: Point, variables: Sequence[Variable]) -> str:
    return described({variable.path: point.setting[variable.path] for variable in variables})


def _outcome(point: Point) -> str:
    assert point.plan is not None
    split = f" ({strategy_of(point.plan, brief=True)})" if point.pes != 1 else ""
    return f"{_time(point)} on {_pes(point)}{split}"


def _pes(point: Point) -> str:
    assert point.plan is not None
    return counted(point.pes or 0, noun_of(point.plan))


def _time(point: Point) -> str:
    return format_seconds(point.seconds or 0)
