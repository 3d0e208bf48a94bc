"""What a language model does besides multiplying by weights: its blocks and their attention."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple


class Latent(NamedTuple):
    """Describes multi-head latent attention, whose heads all read one compressed cache."""

    kv_rank: int
    rope_size: int
    """The part of each key that carries its position, and is cached beside the latent vector."""
    value_size: int


class Indexer(NamedTuple):
    """Describes the small attention that picks the `top_k` tokens to which a query attends."""

    heads: int
    head_size: int
    top_k: int


@dataclass(frozen=True)
class Attention:
    """Describes the attention of one block, by the sizes that its time and its cache depend on."""

    heads: int
    kv_heads: int
    head_size: int
    """The size of each query and each key."""
    window: int | None = None
    """The most tokens that a query sees, by a sliding window or by chunks."""
    latent: Latent | None = None
    indexer: Indexer | None = None


@dataclass(frozen=True)
class TransformerBlock:
    """Describes one transformer block: an attention, and then an MLP or experts."""

    attention: Attention
    stages: range
    """The numbers of the workload's stages that hold its weights."""


@dataclass(frozen=True)
class Architecture:
    """Describes a decoder-only language model. The stages after its last block's are its head."""

    hidden: int
    vocabulary: int
    blocks: tuple[TransformerBlock, ...]
    unpriced: tuple[str, ...] = ()
    """The types of its layers that are neither attention nor an MLP, such as "linear_attention"."""
    context: int | None = None
    """The most tokens of a prompt and its answer together, if its config says."""


class Role(Enum):
    """Says how tensor parallelism splits the layers of a stage."""

    COLUMN = auto()
    ROW = auto()
    REPLICATED = auto()
    EXPERTS = auto()
