"""Finds dead channels, the layer inputs that are always zero, in a model's exported graph.

The graph shows one path, so the result is a hint: a layer checks such inputs in every call.
"""

import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.utils._pytree import tree_map_only

from sonic.models.introspection import has_hooks, has_replaced_forward
from sonic.models.linears import NamedLinear
from sonic.models.tracing.trace import (
    ExampleInputs,
    StubModule,
    describe_error,
    device_of,
    isolated,
    tensors_in,
)
from sonic.models.tracing.zero_rules import RULES, KnownZeros
from sonic.models.weight_stats import WeightStats

_LINEAR = torch.ops.aten.linear.default
_EMBEDDING = torch.ops.aten.embedding.default


class NotExportable(Exception):
    """`torch.export` cannot give the model's graph, for the reason that is its message."""


def has_dead_channels(
    model: nn.Module, linears: Sequence[NamedLinear], stats: Mapping[str, WeightStats]
) -> bool:
    """Tells whether any channel starts out zero. Exporting a large model takes many seconds."""
    if any(layer.zero_rows.any() for layer in stats.values()):
        return True
    layers = {linear.module for linear in linears}
    for module in model.modules():
        if module in layers or isinstance(module, nn.Embedding):
            continue
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            zeros = None if "bias" in name else _zeros_of(tensor)
            if zeros is None or not zeros.ndim:
                continue
            matrix = zeros.reshape(-1, zeros.shape[-1])
            if matrix.all(0).any() or (zeros.ndim == 2 and matrix.all(1).any()):
                return True
    return False


def find_dead_inputs(
    model: nn.Module,
    linears: Sequence[NamedLinear],
    stats: Mapping[str, WeightStats],
    weight_of: Callable[[NamedLinear], Tensor],
    inputs: ExampleInputs,
) -> dict[str, Tensor]:
    """Marks, for each layer that is called, the input channels that are zero in all its calls."""
    program, layers, constants = _export(model, linears, inputs)
    known: dict[fx.Node, Any] = {}
    dead: dict[str, Tensor] = {}
    for node in program.graph.nodes:
        linear = layers.get(node.args[1].name) if node.target is _LINEAR else None
        if linear is not None:
            x = known.get(node.args[0])
            if x is None:
                marks = torch.zeros(linear.shape[1], dtype=torch.bool, device="cpu")
            else:
                marks = x.zero.reshape(-1, linear.shape[1]).all(0)
            dead[linear.name] = marks & dead.get(linear.name, marks)
            rows = _dead_rows(linear, marks, stats[linear.name], weight_of)
            known[node] = _known_zeros(rows, node.meta["val"], is_constant=False)
        elif node.op == "placeholder" and node.name in constants:
            zeros = _zeros_of(constants[node.name])
            known[node] = _known_zeros(
                False if zeros is None else zeros, node.meta["val"], is_constant=True
            )
        else:
            known[node] = _propagate(node, known)
    return dead


def _dead_rows(
    linear: NamedLinear,
    dead: Tensor,
    stats: WeightStats,
    weight_of: Callable[[NamedLinear], Tensor],
) -> Tensor:
    """Marks the outputs of a layer that are zero when its `dead` inputs are."""
    rows = stats.zero_rows
    bias = linear.bias()
    if (dead & ~stats.zero_cols).any():
        weight = weight_of(linear)
        rows = ~(weight[:, ~dead.to(weight.device)] != 0).any(1).cpu()
    return rows if bias is None else rows & (bias == 0).cpu()


def _propagate(node: fx.Node, known: Mapping[fx.Node, Any]) -> Any:
    """Returns a node's `KnownZeros`, a list of them for several results, or None.

    None stands for a result that is no tensor, or whose shape depends on the data.
    """
    inputs = [known.get(source) for source in node.all_input_nodes]
    if node.target is operator.getitem and isinstance(inputs[0], list):
        return inputs[0][cast(int, node.args[1])]
    is_constant = all(isinstance(each, KnownZeros) and each.is_constant for each in inputs)
    is_sized = all(isinstance(each, KnownZeros) and each.zero.numel() for each in inputs)
    marks = _apply_rule(node, known) if is_sized else False
    value = node.meta.get("val")
    if isinstance(value, list | tuple):
        by_result = marks if isinstance(marks, list | tuple) else [False] * len(value)
        return [_known_zeros(*pair, is_constant) for pair in zip(by_result, value, strict=True)]
    return _known_zeros(marks, value, is_constant)


def _apply_rule(node: fx.Node, known: Mapping[fx.Node, Any]) -> Any:
    """Returns the marks that the operator's rule gives, or False if it has none."""
    op: Any = node.target
    is_aten = isinstance(op, torch._ops.OpOverload) and op.namespace == "aten"
    if not is_aten or op is torch.ops.aten.view.dtype:
        return False
    rule = RULES.get(op.overloadpacket.__name__)
    if rule is None or not any(known[source].zero.any() for source in node.all_input_nodes):
        return False
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
    given = {argument.name: argument.default_value for argument in op._schema.arguments}
    try:
        return rule(op, **given | dict(zip(given, args, strict=False)) | dict(kwargs))
    except (RuntimeError, LookupError, TypeError):
        # A rule may not fit a rare overload, and knowing nothing is always sound.
        return False


def _known_zeros(marks: Tensor | bool, value: object, is_constant: bool) -> KnownZeros | None:
    """Broadcasts the marks to the shape of a node's `value`, if that is a tensor of fixed shape."""
    if not isinstance(value, Tensor) or not all(type(length) is int for length in value.shape):
        return None
    if marks is False:
        return KnownZeros.nothing(value.shape, is_constant=is_constant)
    return KnownZeros(torch.as_tensor(marks, device="cpu").expand(value.shape), is_constant)


def _zeros_of(tensor: Tensor | None) -> Tensor | None:
    """Marks a constant's zeros, or returns None if they cannot be relied on.

    A buffer of nothing but zeros is probably state that has yet to be written.
    """
    if type(tensor) not in (Tensor, nn.Parameter) or tensor is None or tensor.is_meta:
        return None
    if tensor.layout is not torch.strided or tensor.is_quantized or not tensor.numel():
        return None
    marks = (tensor == 0).cpu()
    return None if marks.all() and not isinstance(tensor, nn.Parameter) else marks


def _export(
    model: nn.Module, linears: Sequence[NamedLinear], inputs: ExampleInputs
) -> tuple[ExportedProgram, dict[str, NamedLinear], dict[str, Tensor]]:
    """Returns the graph, and the layers and other constants by the names of their placeholders."""
    if any(map(has_replaced_forward, model.modules())):
        raise NotExportable("a module has had its forward replaced")
    device = device_of(model)
    stubs = {linear.module: _LinearStub(linear, device) for linear in linears}
    hooked = [module for module in model.modules() if has_hooks(module)]
    with isolated(model, stubs, hooks=False) as root, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for module in (stubs.get(one, one) for one in hooked):
            module.register_forward_pre_hook(
                lambda _, *given: _made_nonzero(given), with_kwargs=True
            )
            module.register_forward_hook(lambda _, __, result: _made_nonzero(result))
        flat = _FlatOutputs(root)
        given = inputs.without_cache(model).copy_to(device)
        try:
            # Without in-place operators, no write can reach a value through an alias.
            program = torch.export.export(flat, given.args, dict(given.kwargs), strict=False)
            program = program.run_decompositions({})
        except Exception as error:
            raise NotExportable(describe_error(error)) from error
        signature = program.graph_signature
        parameters = {n: flat.get_parameter(k) for n, k in signature.inputs_to_parameters.items()}
        buffers = {n: flat.get_buffer(k) for n, k in signature.inputs_to_buffers.items()}
    owners = {stubs[linear.module].weight: linear for linear in linears}
    layers = {node: owners[tensor] for node, tensor in parameters.items() if tensor in owners}
    constants = {n: t for n, t in (parameters | buffers).items() if n not in layers}
    written = {*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()}
    keys = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
    used = {n.name for n in program.graph.nodes if any(u.target is not _EMBEDDING for u in n.users)}
    constants = {n: t for n, t in constants.items() if keys[n] not in written and n in used}
    return program, layers, constants


def _made_nonzero(values: Any) -> Any:
    """Stands in for a hook, which may turn any zero into something else."""
    return tree_map_only(Tensor, lambda t: t + 1 if t.is_floating_point() else t, values)


class _FlatOutputs(nn.Module):
    """Wraps a model to return a list of tensors, which `torch.export` always accepts."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        return list(tensors_in(self.model(*args, **kwargs)))


class _LinearStub(StubModule):
    """Appears in the graph as one `linear`, however the layer is stored or masked."""

    def __init__(self, linear: NamedLinear, device: torch.device) -> None:
        one = torch.ones(1, dtype=linear.parameter.dtype, device=device)
        super().__init__(linear, one)
        self.weight = nn.Parameter(one.expand(linear.shape), requires_grad=False)

    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.linear(input, self.weight)
