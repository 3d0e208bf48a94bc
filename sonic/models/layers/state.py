"""A rewritten layer's entries in a state dict: the same keys and shapes as before."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from sonic.models.trials.pairing import indices

if TYPE_CHECKING:
    from sonic.models.layers.layer import RewrittenLinear


def save_state(layer: "RewrittenLinear", state: dict[str, Any], prefix: str) -> None:
    weight = layer.unpacked()
    tensors = {"weight": weight.T.contiguous() if layer.form.transposed else weight}
    if layer._bias is not None:
        tensors["bias"] = layer._bias.to("cpu", copy=True)
    for name, tensor in tensors.items():
        if name in layer.form.masked:
            state[f"{prefix}{name}_orig"] = tensor
            state[f"{prefix}{name}_mask"] = (tensor != 0).to(tensor.dtype)
        else:
            state[prefix + name] = tensor


def load_state(
    layer: "RewrittenLinear",
    state: dict[str, Any],
    prefix: str,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    """Among ranks, a tensor may be whole, or this rank's part as `save_state` gave it."""
    given = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
    before = {"weight": layer.unpacked(), "bias": layer._bias}
    after = dict(before)
    for name, held in before.items():
        if held is None:
            continue
        if (tensor := _take(given, name)) is None:
            missing.append(prefix + name + ("_orig" if name in layer.form.masked else ""))
        elif (own := _own_part(layer, tensor.detach(), held)) is None:
            needed = held.shape[:: -1 if layer.form.transposed else 1]
            errors.append(
                f"{prefix}{name} has shape {tuple(tensor.shape)}, and this layer needs "
                f"{tuple(needed)}."
            )
            return
        else:
            after[name] = own.to(held.dtype)
    unexpected.extend(prefix + name for name in given)
    pairs = ((before[name], after[name]) for name in before)
    is_same = all(old is None or new is None or old.cpu().equal(new.cpu()) for old, new in pairs)
    # Which inputs are dead depends on other layers, whose weights may have changed too.
    if not is_same or (layer.shed is not None and layer.shed.dead_inputs.any()):
        assert after["weight"] is not None
        layer.reload(after["weight"], after["bias"])


def _take(given: dict[str, Tensor], name: str) -> Tensor | None:
    if name not in given and {f"{name}_orig", f"{name}_mask"} <= given.keys():
        return given.pop(f"{name}_orig") * given.pop(f"{name}_mask")
    return given.pop(name, None)


def _own_part(layer: "RewrittenLinear", tensor: Tensor, held: Tensor) -> Tensor | None:
    form = layer.form
    tensor = tensor.T if form.transposed and tensor.ndim == 2 else tensor
    if tensor.shape == held.shape:
        return tensor
    if tensor.shape != form.way.shape[: held.ndim]:
        return None
    rows = tensor[indices(form.pieces[0].rows).to(tensor.device)]
    return rows if rows.ndim == 1 else rows[:, form.pieces[0].cols.slice]
