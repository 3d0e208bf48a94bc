"""Connects the rewritten layers of each tensor-parallel group to the module that owns them."""

from collections.abc import Iterable, Iterator

from torch import nn

from sonic.models.layers.heads import ConfigWithHeads, LocalHeads
from sonic.models.layers.layer import RewrittenLinear
from sonic.models.layers.peers import Peers
from sonic.models.layers.scope import Scope, SummedGradients, Watch, wrapping_of
from sonic.models.layers.switch import Switch
from sonic.models.structure.groups import Group, Place, Source
from sonic.planner.models.ways import Split
from sonic.planner.steps import Span


def join_groups(groups: Iterable[Group]) -> None:
    """Once the layers are installed. A group that the plan makes no use of is left as it is."""
    for group in groups:
        columns = [s.module for s in group.columns if isinstance(s.module, RewrittenLinear)]
        if any(map(_needs_its_group, columns)):
            _join(group, columns)


def _needs_its_group(column: RewrittenLinear) -> bool:
    form = column.form
    is_taller = form.way.shape[0] > form.way.given_shape[0]
    return is_taller or form.member > 0 or (form.is_local and form.way.split is Split.ROWS)


def _join(group: Group, columns: list[RewrittenLinear]) -> None:
    first, row = columns[0].form, group.row.module
    peers = first.peers if first.is_local and first.way.split is Split.ROWS else None
    is_callers = group.source is Source.CALLER
    # The caller's code may reach these layers by any method, and has declared what they give.
    switch = Switch(at_rest=is_callers and peers is not None)
    for column in columns:
        column.outbound = switch
    layers: set[nn.Module] = {*columns}
    if isinstance(row, RewrittenLinear):
        row.inbound = switch
        layers.add(row)

    watch = Watch(group.owner, group.inside, layers)
    # A shared launch alone leaves the hidden features as they were.
    changes_features = peers is not None or first.way.widening is not None
    droppers = list(_droppers(group)) if changes_features else []
    scope = Scope(switch, watch, peers is not None, is_callers, droppers)
    wrapping = wrapping_of(group.owner)
    if group.source is Source.SEQUENTIAL:
        wrapping.starting[_index_of(group.columns[0].module, group.owner)] = scope
        wrapping.ending[_index_of(row, group.owner)] = scope
        return
    wrapping.arounds.append(scope)
    if peers is None:
        return
    if group.block.is_attention:
        assert isinstance(row, RewrittenLinear)
        scope.heads = _local_heads(group, row, peers)
        if switch.at_rest:
            scope.heads.swap()
        else:
            wrapping.attention = scope
    for part in group.replicated:
        holder, places = (part, _places(part)) if isinstance(part, nn.Module) else (part[0], [part])
        if places:
            wrapping_of(holder).arounds.append(SummedGradients(switch, peers, places))


def _index_of(layer: nn.Module, sequential: nn.Module) -> int:
    """Of the child that is the layer, or holds it."""
    children = enumerate(sequential._modules.values())
    return next(i for i, child in children if child is not None and layer in child.modules())


def _places(module: nn.Module) -> list[Place]:
    return [(one, name) for one in module.modules() for name, _ in one.named_parameters("", False)]


def _droppers(group: Group) -> Iterator[nn.Module]:
    """A mask that is drawn for padded or local features would not be the dense model's."""
    for module in (group.owner, *group.inside):
        rates = [v for name, v in vars(module).items() if "drop" in name and type(v) is float]
        if any(rates) or (isinstance(module, nn.Dropout) and module.p):
            yield module


def _local_heads(group: Group, row: RewrittenLinear, peers: Peers) -> LocalHeads:
    width = group.block.width
    spans = [Span(p.cols.start // width, p.cols.stop // width) for p in row.form.way.pieces]
    own = spans[peers.index]
    heads = LocalHeads(peers, spans, [(*at, n) for at, n in group.local_attributes(own).items()])
    if group.source is Source.TRANSFORMERS:
        configs = (vars(module).get("config") for module in (group.owner, *group.inside))
        heads.config = next(filter(None, configs), None)
        if type(group.owner).__name__ == "Phi3Attention":
            local_config = ConfigWithHeads(heads.config, own.length)
            heads.attributes.append((group.owner, "config", local_config))
    return heads
