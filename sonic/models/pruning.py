"""`sonic.prune_`, for a tensor or for every linear layer of a model."""

from typing import TypeVar

from torch import Tensor, nn

from sonic import pruning
from sonic.core.errors import SonicError, warn
from sonic.core.sparsity import parse_sparsity
from sonic.models.sites import Site, find_sites, unwrapped

Pruned = TypeVar("Pruned", bound=Tensor | nn.Module)


def prune_(weight: Pruned, sparsity: str) -> Pruned:
    """Prunes a tensor, a parameter or a model in place, as `prune` would, and returns it.

    Each layer of a model is pruned on its own, along its inputs. Tied weights, and the head that
    gives a language model's logits, are left whole.
    """
    if not isinstance(weight, nn.Module):
        return pruning.prune_(weight, sparsity)  # type: ignore[return-value]
    parse_sparsity(sparsity)
    sites, skipped = find_sites(unwrapped(weight))
    if not (sites := [site for site in sites if site.is_prunable]):
        first = f" {skipped[0].as_the_first()}" if skipped else ""
        raise SonicError(f"the model has no linear layer to prune.{first} Pass each weight.")
    if empty := next((site for site in sites if site.stored.is_meta), None):
        raise SonicError(f"{empty.name} is on the meta device and has no values. Load it first.")
    for site in sites:
        _prune_layer(site, sparsity)
    if skipped:
        warn(f"{len(skipped)} layers were not pruned. {skipped[0].as_the_first()}")
    return weight


def _prune_layer(site: Site, sparsity: str) -> None:
    pruned = pruning.prune_(site.weight(), sparsity)
    if "weight" in site.masked:
        stored = pruned.T if site.transposed else pruned
        site.module.get_buffer("weight_mask").mul_(stored != 0)
        site.module.weight = stored
