"""Turns a plan for serving into the machine and the options with which `optimize` runs it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from sonic.core.errors import SonicError
from sonic.core.formatting import counted
from sonic.models.experts.finding import NamedExperts
from sonic.models.linears import NamedLinear
from sonic.models.workloads.blocks import block_number
from sonic.planner.ir.model_plan import ModelPlan
from sonic.planner.ir.node import Node
from sonic.planner.ir.operators import ExpertsOperator
from sonic.planner.ir.usage import BatchMix
from sonic.planner.ir.workload import ModelWorkload
from sonic.planner.search.options import DEFAULT_BATCH, Options
from sonic.topologies.machine import Machine


def as_served(plan: ModelPlan, options: Options, ranks: int) -> tuple[Machine, Options]:
    """Returns the plan's PEs in the order of their ranks, and options that keep its degrees.

    `ranks` is 0 without a process group. The layers are planned again, from their real weights.
    """
    serving = plan.serving
    if serving is None:
        raise SonicError(
            "this plan was not made for serving, and so has no degrees to run. Give plan.machine "
            "in its place, or plan again with input_tokens and output_tokens."
        )
    if reason := serving.why_unrunnable():
        raise SonicError(reason)
    if options.shards is not None or options.batch != BatchMix.parse(DEFAULT_BATCH):
        raise SonicError("a plan for serving sets batch and shards. Leave them out.")
    if ranks != serving.pe_count and (ranks or serving.dp > 1):
        raise SonicError(
            f"the plan ({serving.degrees}) takes {counted(serving.pe_count, 'rank')}, and this "
            f"process is one of {ranks or 1}. Start {serving.pe_count} with torchrun, give a "
            f"group of so many, or plan again with pp=1 and tp × dp = {ranks or 1}."
        )
    users = plan.batch.largest
    calls = Counter({serving.asked.input_tokens: users})
    calls[users] += serving.asked.output_tokens
    activations = options.activations or (None if options.keeps_x else plan.activations)
    reserve_bytes = plan.reserve_bytes if options.reserve_bytes is None else options.reserve_bytes
    return plan.machine.select(serving.pes), replace(
        options,
        batch=BatchMix.parse(calls),
        shards=serving.tp,
        expert_parallel=serving.ep if plan.experts else None,
        reserve_bytes=reserve_bytes,
        activations=activations,
    )


def check_same_model(
    plan: ModelPlan, linears: Iterable[NamedLinear], experts: Iterable[NamedExperts]
) -> None:
    """Refuses a model in which a layer has another shape than the plan gives it."""
    remedy = "Plan this model, with sonic.Workload.from_model."
    for linear in linears:
        sharding = plan.shardings.get(linear.name)
        if sharding is not None and sharding.given_shape != tuple(linear.shape):
            raise SonicError(
                f"the plan is for {plan.name}, whose {linear.name} has shape "
                f"{sharding.given_shape}, and this model's has {tuple(linear.shape)}. {remedy}"
            )
    planned = _experts_by_block(plan)
    for layer in experts:
        operator = planned.get(block_number(layer.name))
        if operator is not None and operator.experts != layer.form.sizes:
            raise SonicError(
                f"the plan is for {plan.name}, whose {layer.name} has {operator.experts}, and "
                f"this model's has {layer.form.sizes}. {remedy}"
            )


def with_routing(workload: ModelWorkload, plan: ModelPlan) -> ModelWorkload:
    """Gives each layer of experts the plan's routing, so that its experts are placed as there."""
    planned = _experts_by_block(plan)

    def routed(layer: Node) -> Node:
        operator = planned.get(block_number(layer.name)) if layer.experts else None
        return layer if operator is None else replace(layer, routing=operator.routing)

    return workload.mapped(routed)


def _experts_by_block(plan: ModelPlan) -> dict[int, ExpertsOperator]:
    """Returns the experts by their block's number, as a checkpoint may have other names."""
    operators = {name: one.layout.operator for name, one in plan.shardings.items()}
    return {
        block_number(name): operator
        for name, operator in operators.items()
        if isinstance(operator, ExpertsOperator)
    }
