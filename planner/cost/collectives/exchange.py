"""The time of an exchange, in which each PE sends each other as much as it has to."""

import numpy as np
from numpy.typing import ArrayLike

from sonic.planner.cost.collectives.algorithms import messages_schedule
from sonic.planner.cost.collectives.protocols import fastest_protocol
from sonic.planner.cost.collectives.tuner import collective_seconds
from sonic.planner.ir.steps import Op
from sonic.topologies.network.messages import LinkLoad, Messages, loads
from sonic.topologies.network.routes import routes
from sonic.topologies.tree import Module


def exchange_seconds(
    root: Module, sources: ArrayLike, targets: ArrayLike, nbytes: ArrayLike
) -> float:
    """Predicts one group of NCCL's sends, between PEs at these positions in a machine.

    It lasts until the busiest wire of every link is done, and until the largest message on each
    link has crossed the whole of its route. A link that no message crosses plays no part.
    """
    found = loads(root, Messages.of(sources, targets, nbytes))
    return max((max(_load_seconds(one), _largest_seconds(root, one)) for one in found), default=0.0)


def _load_seconds(load: LinkLoad) -> float:
    sources, targets, _ = load.messages
    width = int(targets.max()) + 1
    pairs = np.divmod(np.unique(sources * width + targets), width)
    peers = max(int(np.unique(pes, return_counts=True)[1].max()) for pes in pairs)
    return fastest_protocol(messages_schedule(load, peers), 1)[0]


def _largest_seconds(root: Module, load: LinkLoad) -> float:
    source, target, nbytes = (one[load.messages.nbytes.argmax()] for one in load.messages)
    [route] = routes(root, np.array([[source, target]]))
    return collective_seconds(Op.SEND_RECV, float(nbytes), 2, route)
