"""`sonic.build`: from a plan and a weight to a layer."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import ParameterList

from sonic.core.errors import SonicError, warn
from sonic.core.formatting import counted
from sonic.distributed.agreement import Facts, Purpose, layout_facts, ranks_agree
from sonic.distributed.executor import groups_needed
from sonic.distributed.groups import GroupLike, RankGroup, connect, rank_group_of
from sonic.distributed.selection import choose_methods
from sonic.kernels.mosaic.entries import Entries
from sonic.kernels.mosaic.stacked import Stacked
from sonic.kernels.mosaic.stored_zeros import warn_of_slow_zeros
from sonic.nn.devices import DeviceLike, choose_devices, device_of_group
from sonic.nn.dtensors import is_dtensor
from sonic.nn.elementwise import ElementwiseLayer
from sonic.nn.experts import ExpertsLayer
from sonic.nn.layers import Layer
from sonic.nn.sharded import linear_layer
from sonic.nn.shared_values import compare_experts, compare_values
from sonic.nn.slicing import Slicer
from sonic.nn.trainable import TrainableLayer
from sonic.nn.trials import Trial, Trials, is_checked
from sonic.nn.values import check_is_plain
from sonic.nn.weights import WeightForm, WeightLike, check_operands, nonzeros_of, unsorted_keys
from sonic.planner.ir.plan import Plan

_BUILDING = Purpose("build", "layer", "sonic.build")


def build(
    plan: Plan,
    weight: "WeightLike | None" = None,
    bias: Tensor | None = None,
    *,
    device: DeviceLike | None = None,
    kernel: str | None = None,
    group: "GroupLike | None" = None,
    trainable: bool = False,
) -> Layer:
    """Makes the `nn.Module` that computes `x @ weight.T + bias` as planned.

    Among ranks, every rank must call this with the same plan and values; rank i keeps only
    PE i's shard. Alone, one process drives all the shards.

    On a GPU, a close call between packed and dense storage is timed once, and the outcome is kept
    on disk. `layer.trials` says what was found.

    Args:
        weight: [out, in], of the planned shape and type, plain or quantised. The layer keeps no
            reference to it. An elementwise plan has none. For [experts, out, in], the layer is
            called as `layer(x, experts)`.
        bias: [out], or [experts, out].
        device: where to run, in place of the plan's kind of device.
        kernel: a code path to force, such as "portable".
        group: the process group or `DeviceMesh` whose i-th rank is PE i, in place of all ranks.
        trainable: whether `layer.values` is a parameter, in the order of the weight's CSR. So is
            the bias, if it requires a gradient.
    """
    rank_group = rank_group_of(group)
    device = device_of_group(group) if device is None else device
    with ranks_agree(rank_group, _BUILDING) as facts:
        facts |= _facts(plan, weight, bias, trainable) if rank_group else {}
        source = check_operands(plan, weight, bias)
        if not trainable:
            warn_of_slow_zeros(source)
        local_bias = bias.to_local() if is_dtensor(bias) else bias
        entries = _trainable_entries(plan, source) if trainable else None
        fixed = (source, local_bias) if entries is None else (entries, None)
        layer = _build_here(plan, *fixed, device, kernel, rank_group, trainable)
        layer.value_tables.listed = unsorted_keys(weight)
        if entries is not None:
            layer = TrainableLayer(layer, entries, local_bias)
        facts["the kind of device"] = layer.device.type
    layer.plan = plan
    layer.has_bias = bias is not None
    given = [*weight, bias] if isinstance(weight, Sequence | ParameterList) else [weight, bias]
    layer.weight_wants_gradient = not trainable and any(
        getattr(one, "requires_grad", False) for one in given
    )
    # Ranks that send each other nothing may each have a weight of their own.
    groups = [] if rank_group is None else groups_needed(plan.layout, len(rank_group))
    if rank_group is not None and groups:
        if isinstance(layer, ExpertsLayer) and isinstance(source, Stacked):
            compare_experts(rank_group, _BUILDING, source, layer.own_experts, local_bias)
        elif source is not None and not isinstance(source, Stacked) and len(rank_group) > 1:
            compare_values(rank_group, _BUILDING, source, local_bias)
        connect(groups, layer.device, rank_group)
        choose_methods([(plan.layout, rank_group)], plan.machine, layer.device)
    return layer


def _build_here(
    plan: Plan,
    source: WeightForm | Stacked | None,
    bias: Tensor | None,
    device: DeviceLike | None,
    kernel: str | None,
    rank_group: RankGroup | None,
    trainable: bool,
) -> Layer:
    """Builds this process's layer, without any communication."""
    layout = plan.layout
    if rank_group is not None and len(rank_group) < layout.reach:
        raise _too_few_ranks(plan, len(rank_group))
    pes = [rank_group.pe] if rank_group else plan.pes
    weight_device = torch.device("cpu") if source is None else source.device
    devices = choose_devices(plan.machine, weight_device, device, pes=pes)
    if devices.caveat:
        warn(devices.caveat)
    if source is None:
        if kernel not in (None, "torch"):
            raise SonicError(f'kernel "{kernel}" does not run {plan.op}. Leave out kernel=.')
        return ElementwiseLayer(layout, rank_group, devices)
    if isinstance(source, Stacked):
        return ExpertsLayer(layout, rank_group, devices, source, bias, kernel)
    slicer = Slicer(layout, source, bias, kernel, needs_zeros=trainable)
    trials: tuple[Trial, ...] = ()
    if kernel is None:
        layout, trials = Trials(plan, devices, rank_group).settle(layout, slicer.block)
    for trial in trials:
        if (trial.overrules or not trial.seconds) and not is_checked(devices.home):
            warn(f"The {layout.operator.title()} weight is stored {trial}.")
    make_shard = partial(slicer.shard, layout)
    layer = linear_layer(layout, rank_group, devices, make_shard, slicer.late_bias(devices.home))
    layer.trials = trials
    return layer


def _trainable_entries(plan: Plan, source: WeightForm | Stacked | None) -> Entries:
    """Lists a weight's entries, which stay its pattern whatever values they are given."""
    if source is None or isinstance(source, Stacked):
        raise SonicError(
            f"trainable=True needs one matrix, and the plan is for {plan.op}. Leave it out."
        )
    check_is_plain(plan.layout, "trainable=True")
    return replace(nonzeros_of(source), device=source.device)


def _facts(plan: object, weight: object, bias: object, trainable: bool) -> Facts:
    """Returns what ranks must agree on, from arguments that have not been checked yet."""
    shape = getattr(weight, "shape", None)
    facts = {} if shape is None else {"the weight's shape": str(tuple(shape))}
    facts["the bias"] = "none" if bias is None else "one given"
    facts["trainable"] = str(bool(trainable))
    return facts | (layout_facts(plan.layout) if isinstance(plan, Plan) else {})


def _too_few_ranks(plan: Plan, ranks: int) -> SonicError:
    reach = plan.layout.reach
    skips_pes = reach > len(plan.shards)
    needs = f"uses PE {reach - 1}" if skips_pes else f"has {reach} shards"
    remedy = f"on machine.select(range({ranks}))" if skips_pes else f"with shards={ranks}"
    return SonicError(
        f"the plan {needs}, and the process group has {counted(ranks, 'rank')}. "
        f"Start {reach} ranks or more, or plan {remedy}."
    )
