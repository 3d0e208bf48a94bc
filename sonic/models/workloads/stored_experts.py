"""Finds a layer of experts in a checkpoint, which may stack them or hold each one apart."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence

from sonic.core.dtypes import DType
from sonic.core.experts import Experts
from sonic.core.matmul import Matmul, Storage
from sonic.io.checkpoint import ALL, LazyTensor
from sonic.io.quantized.config import cannot_hold
from sonic.io.stack import LazyStack, is_quantized
from sonic.io.tensor_names import holds_real_values
from sonic.models.checkpoints.reading import ModelCheckpoint
from sonic.models.weight_stats import analyse_weight
from sonic.models.workloads.blocks import block_named, block_number
from sonic.planner.ir.node import Node

ALIKE = "The experts of each layer all get the zeros and the type of its fullest matrix."
_ROUTED = re.compile(r"(.*?\.\d+\.)(?:\w+\.)?(experts\.(?!.*bias$)|(?:gate|router)\.weight$)")
_DECODER = ("model.layers.", "model.language_model.layers.")
_MATRIX = re.compile(r"(?:(\d+)\.)?(\w+)(?:\.weight)?")
_GATE_UP = "gate_up_proj"
_GATE = "gate_proj", "w1"
_UP = "up_proj", "w3"
_DOWN = "down_proj", "w2"


class StoredExperts:
    """Sorts the tensors of a mixture's checkpoint. Its modules have two sets of names."""

    def __init__(
        self, names: Iterable[str], of_experts: Iterable[str], checkpoint: ModelCheckpoint
    ) -> None:
        """Takes the `names` of all the model's layers, and those of its layers `of_experts`."""
        self._checkpoint = checkpoint
        blocks = set(map(block_named, of_experts))
        names = [name for name in names if name.startswith(_DECODER)]
        last = max(map(block_number, names), default=math.inf)
        self._keys: dict[str | None, dict[str, str]] = {}
        self.routers: set[str] = set()
        self.unplanned: set[str] = set()
        """The tensors of experts and of multi-token prediction, which are no weight of any PE's."""
        for key in checkpoint.tensors if blocks else ():
            match = _ROUTED.match(key)
            if key.startswith("mtp.") or (key.startswith(_DECODER) and block_number(key) > last):
                self.unplanned.add(key)
            elif match and match[1] in blocks and match[2] == "experts.":
                self._keys.setdefault(match[1], {})[key[match.end() :]] = key
                self.unplanned.add(key)
            elif match and match[1] in blocks:
                self.routers.add(key)

    def with_stats(self, layer: Node) -> Node:
        """Gives the layer the pattern and the type of its experts' fullest matrix."""
        return fullest(self._each_matrix(layer))

    def stacks(self, name: str, experts: Experts) -> tuple[LazyStack, LazyStack]:
        """Returns a layer's two products, unread. A gate that is stored apart comes first."""
        checkpoint = self._checkpoint
        gate_up, down = experts.shapes(experts.width)
        shapes = dict.fromkeys(_GATE + _UP, (experts.width, experts.hidden))
        shapes |= {_GATE_UP: gate_up} | dict.fromkeys(_DOWN, down)
        found = {
            (match[2], match[1] and int(match[1])): key
            for end, key in self._keys.get(block_named(name), {}).items()
            if (match := _MATRIX.fullmatch(end)) and match[2] in shapes
        }
        # Some families stack [in, out]. The two matrices are never both square, so one shows it.
        is_flipped = any(
            checkpoint.tensors[key].shape[1:] == shapes[part][::-1] != shapes[part]
            for (part, _), key in found.items()
        )
        parts = {part for part, _ in found}

        def matrices(*aliases: str) -> Sequence[LazyTensor]:
            """Gives one [out, in] matrix of each expert."""
            part = next((one for one in aliases if one in parts), aliases[0])
            shape = shapes[part]
            if key := found.get((part, None)):
                stored = checkpoint.get(key, (experts.count, *shape[:: -1 if is_flipped else 1]))
                return LazyStack.of(stored, transposed=is_flipped).parts
            keys = (found.get((part, n), f"{name}.{n}.{part}.weight") for n in range(experts.count))
            return [checkpoint.get(key, shape) for key in keys]

        second = LazyStack([[one] for one in matrices(*_DOWN)])
        apart = [_GATE, _UP] if experts.is_gated else [_UP]
        firsts = [(_GATE_UP,)] if _GATE_UP in parts else apart
        return LazyStack(list(zip(*(matrices(*one) for one in firsts), strict=True))), second

    def _each_matrix(self, layer: Node) -> Iterator[Node]:
        """Yields the layer as if all its matrices were like one. Unquantised ones come first."""
        assert layer.experts is not None
        first, second = self.stacks(layer.name, layer.experts)
        for matrix in sorted(first.parts + second.parts, key=is_quantized):
            dtype = matrix.dtype
            if is_quantized(matrix):
                pattern = analyse_weight(matrix.quantized(dtype)).pattern
                plain = layer.with_values(pattern, DType.parse(dtype))
                yield plain.quantised(matrix.narrow, matrix.activations)
            elif holds_real_values(dtype):
                pattern = analyse_weight(matrix[ALL].contiguous()).pattern
                yield layer.with_values(pattern, DType.parse(dtype))
            else:
                raise cannot_hold(layer.name, f"experts stored as {dtype}")


def fullest(candidates: Iterable[Node]) -> Node:
    """Returns the form of a layer that takes most memory. It looks no further than a dense one."""
    found: dict[Node, None] = {}
    for one in candidates:
        if one not in found and {n for n, tiles in one.census.counts.items() if tiles} == {"dense"}:
            return max([one, *found], key=_packed_bytes)
        found[one] = None
    return max(found, key=_packed_bytes)


def _packed_bytes(layer: Node) -> tuple[float, ...]:
    """Gives its bytes in 2:4 and dense tiles alone, as experts are run, and then in any."""
    forms = (census.whole() for census in (layer.census.expanded(), layer.census))
    return tuple(Matmul(one, layer.precision, Storage.MOSAIC).weight_bytes.item() for one in forms)
