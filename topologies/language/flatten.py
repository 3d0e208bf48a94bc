"""Writes a tree as the keys of a machine file that needs no parameter, catalog or other file."""

from collections.abc import Iterator, Mapping
from typing import Any

from sonic.core.device import Device
from sonic.core.dtypes import ValueType
from sonic.topologies.pe_units import PEUnits, WiredDevice
from sonic.topologies.tree import Link, LinkCalibration, Module

Data = dict[str, Any]


def flatten(root: Module) -> Data:
    """Returns the sections that describe a tree, with figures as plain numbers in base units."""
    tiers: Data = {link.tier: {} for module in root.modules for link in module.links if link.tier}
    return _nonempty(
        tiers=tiers,
        pe_types={device.name: _device(device) for device in root.devices},
        modules={module.name: _module(module) for module in root.modules},
        calibration=dict(_calibrations(root)),
    )


def _calibrations(root: Module) -> Iterator[tuple[str, Data]]:
    """Yields the calibration entries. They have no scales, which the figures already include."""
    for device in root.devices:
        if device.calibration_error is not None:
            yield device.name, {"error": device.calibration_error}
    for module in root.modules:
        for link in module.links:
            if link.calibration:
                yield f"{module.name}.{link.path}", _link_calibration(link.calibration)


def _link_calibration(calibration: LinkCalibration) -> Data:
    data: Data = {"error": calibration.error}
    if calibration.local_copy_scale != 1:
        data["local_copy_scale"] = calibration.local_copy_scale
    for name, (start_s, hops, efficiency, gap) in calibration.protocols._asdict().items():
        data[name] = {"start": start_s, "hop_latencies": hops, "efficiency": efficiency}
        data[name] |= _nonempty(gap_latencies=gap)
    return data


def _device(device: Device) -> Data:
    common = {"kind": device.kind, "launch_latency": device.launch_s} | _nonempty(
        architecture=device.architecture, power=device.watts, price=device.price_per_s
    )
    if isinstance(device, WiredDevice):
        return common | _units(device.units)
    memory = {"capacity": device.memory_bytes, "bandwidth": device.bytes_per_s}
    rates = _rates(device.dense_flops, device.two_four_flops)
    return common | {"memory": memory, **rates, "sm_count": device.sm_count}


def _units(units: PEUnits) -> Data:
    storage = {
        unit.name: _nonempty(count=unit.count, latency=unit.latency_s)
        | {"capacity": unit.capacity_bytes, "bandwidth": unit.bytes_per_s}
        for unit in units.storage
    }
    compute = {
        unit.name: _nonempty(count=unit.count, latency=unit.latency_s, reads=list(unit.reads))
        | _rates(unit.dense_flops, unit.two_four_flops)
        for unit in units.compute
    }
    moves = {
        unit.name: _nonempty(count=unit.count, latency=unit.latency_s, bandwidth=unit.bytes_per_s)
        | {"from": list(unit.sources), "to": list(unit.targets)}
        for unit in units.moves
    }
    return _nonempty(storage=storage, compute=compute, move=moves)


def _rates(dense: Mapping[ValueType, float], two_four: Mapping[ValueType, float]) -> Data:
    return _nonempty(
        dense={dtype.value: rate for dtype, rate in dense.items()},
        two_four={dtype.value: rate for dtype, rate in two_four.items()},
    )


def _module(module: Module) -> Data:
    members: Data = {"members": [{"of": m.name, "count": copies} for m, copies in module.runs]}
    if len(module.runs) == 1:
        members = {"of": module.runs[0].member.name}
    links = {link.name: _link(link) for link in module.links}
    ends = (end for link in module.links for wire in link.wires for end in wire[:2])
    folds = any(link.topology and link.topology.folds_count for link in module.links)
    return members | _nonempty(
        count=list(module.shape) if folds or len(module.shape) > 1 else module.count,
        switches=list(dict.fromkeys(end for end in ends if isinstance(end, str))),
        link=links.pop("link", None),
        links=links,
        power=module.watts,
        price=module.price_per_s,
    )


def _link(link: Link) -> Data:
    flags: Data = {} if link.peer_to_peer else {"peer_to_peer": False}
    if link.in_switch_reduction is not None:
        flags["in_switch_reduction"] = link.in_switch_reduction
    return _nonempty(
        tier=link.tier,
        topology=link.topology and link.topology.value,
        kind=link.kind.value,
        bandwidth=link.bytes_per_s,
        ports=link.ports,
        oversubscription=link.oversubscription > 1 and link.oversubscription,
        rails=link.rails,
        wires=[{"from": first, "to": second, "ports": n} for first, second, n in link.wires],
        slow=link.slow and {"members": list(link.slow.members), "by": link.slow.factor},
    ) | {"latency": link.latency_s, **flags}


def _nonempty(**keys: object) -> Data:
    """Returns the keys whose values are not zero, empty or None."""
    return {key: value for key, value in keys.items() if value}
