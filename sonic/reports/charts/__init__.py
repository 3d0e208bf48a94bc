"""Charts of plans and of what-if analyses. Importing any of them imports matplotlib."""

from sonic.planner.whatif.findings import Findings
from sonic.reports.charts import bars
from sonic.reports.charts.curves import curves
from sonic.reports.charts.panels import Panel
from sonic.reports.charts.strategies import strategy_maps


def panels_of(findings: Findings) -> list[Panel]:
    """Every chart that has something to show; at least one."""
    kinds = curves, bars.comparison, strategy_maps, bars.pareto, bars.bottlenecks, bars.failures
    return [panel for kind in kinds for panel in kind(findings)]
