"""The keys of the machine file. Version 2 adds the rates of narrow types, and 3 two keys of links.

Values may hold parameters, and a key may be left to a tier or to `like`. So this checks only the
structure, and each value is checked where it is read. The classes' docstrings and descriptions are
published in the JSON schema.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationError, WithJsonSchema
from pydantic.json_schema import GenerateJsonSchema

from sonic.core.dtypes import VALUE_TYPES, NarrowType
from sonic.core.files import check_version
from sonic.core.validation import Section, first_mistake
from sonic.topologies.language.document import Document
from sonic.topologies.language.expressions import NAME
from sonic.topologies.tree import LinkKind, NcclProtocols, Topology

VERSION = 3
"""This is the newest version. A file of any version may use any key."""

_REFERENCE = {"type": "string", "pattern": rf"^\${NAME}$"}


def _one_of(choices: Iterable[str]) -> WithJsonSchema:
    return WithJsonSchema({"anyOf": [{"enum": list(choices)}, _REFERENCE]})


def _short_for(key: str, section: type[Section]) -> BeforeValidator:
    """Makes a validator by which a name alone stands for a section with only this key."""

    def expand(data: object) -> object:
        return {key: data} if isinstance(data, str) else data

    return BeforeValidator(expand, json_schema_input_type=str | section)


def _about(description: str, alias: str | None = None) -> Any:
    return Field(default=None, description=description, alias=alias)


Text = Annotated[object, WithJsonSchema({"type": ["string", "number"]})]
Figure = Annotated[object, WithJsonSchema({"anyOf": [{"type": "string"}, {"const": 0}]})]
Number = Annotated[object, WithJsonSchema({"type": ["number", "string"], "minimum": 1})]
Factor = Annotated[object, WithJsonSchema({"type": ["number", "string"], "minimum": 0})]
Values = Annotated[object, WithJsonSchema({"type": ["number", "string", "array"]})]
Flag = Annotated[object, WithJsonSchema({"anyOf": [{"type": "boolean"}, _REFERENCE]})]
Named = dict[str, Annotated[object, WithJsonSchema({"not": {"type": "object"}})]]


class RatesSection(Section):
    """Dense-equivalent operations a second, such as "989 TFLOP/s"."""

    fp16: Figure = None
    bf16: Figure = None
    fp32: Figure = None
    fp64: Figure = None
    fp8: Figure = None
    int8: Figure = None
    int4: Figure = None
    fp4: Figure = None


assert list(RatesSection.model_fields) == list(VALUE_TYPES)


class MemorySection(Section):
    capacity: Figure = _about('Such as "80 GB".')
    bandwidth: Figure = _about('Such as "3.35 TB/s".')


class UnitSection(Section):
    count: Number = _about("Alike units side by side. The other figures are those of one.")
    latency: Figure = _about('Such as "20 ns"; 0 by default.')


class StorageSection(UnitSection, MemorySection):
    """A store inside a PE."""


class ComputeSection(UnitSection):
    """A unit that multiplies."""

    dense: RatesSection | None = None
    two_four: RatesSection | None = None
    reads: Values = _about("The units that it reads directly.")


class MoveSection(UnitSection):
    """A unit that carries data towards the compute units."""

    bandwidth: Figure = _about("Shared by all that it joins.")
    source: Values = _about("One unit, or several to mux.", alias="from")
    to: Values = _about("One unit, or several to broadcast to.")


class PricedSection(Section):
    power: Figure = _about("Such as \"700 W\". A module's is added to its members'.")
    price: Figure = _about("Such as \"2.50 USD/h\". A module's is added to its members'.")


class PETypeSection(PricedSection):
    """A processing element: flat, or wired from storage, compute and move units."""

    like: Text = _about("Another PE, which gives whatever this one leaves out.")
    arguments: Named | None = _about("Names and defaults, which `with` replaces.")
    kind: Annotated[object, _one_of(["gpu", "cpu"])] = None
    architecture: Text = _about('Such as "sm_90". Without one, only two_four rates gain a kernel.')
    launch_latency: Figure = _about("What a short kernel takes beyond its roofline.")
    memory: MemorySection | None = None
    dense: RatesSection | None = None
    two_four: RatesSection | None = None
    sm_count: Number = _about("The SMs or cores that share the rates.")
    storage: dict[str, StorageSection] | None = None
    compute: dict[str, ComputeSection] | None = None
    move: dict[str, MoveSection] | None = None


class TierSection(Section):
    """Figures that several links share."""

    topology: Annotated[object, _one_of(Topology)] = _about("switch by default.")
    kind: Annotated[object, _one_of(LinkKind)] = _about("Sets how much collectives get of it.")
    bandwidth: Figure = _about('Of one port in one direction, such as "450 GB/s".')
    latency: Figure = _about('Between neighbouring members, such as "2 us".')
    ports: Number = _about("For each member; 1 by default.")
    oversubscription: Number = _about('Divides what a member\'s ports carry together, as "4:1".')
    rails: Flag = _about("Whether each port serves only its own share of the member's PEs.")
    in_switch_reduction: Flag = _about("Whether the switch sums. NVLink does from sm_90 on.")
    peer_to_peer: Flag = _about("False if data must go through the host's memory.")


class WiringSection(Section):
    """Ends are indices, slices such as "0:4", switches, or lists that concatenate those."""

    source: Values = _about("Wired one by one to as many ends in `to`.", alias="from")
    broadcast: Values = _about("One end, with a wire to each in `to`.")
    mux: Values = _about("Ends that share one wire to the one in `to`.")
    to: Values = None
    ports: Number = _about("Multiplies the link's ports.")


class SlowSection(Section):
    """A faulty part of a link."""

    members: Values = _about("One whose ports are slow, or the two ends of a slow wire.")
    by: Number = _about("Divides the bandwidth of every group that has those members.")


class LinkSection(TierSection):
    """What joins the members of a module."""

    tier: Text = _about("The tier that gives whatever this link leaves out.")
    wires: list[WiringSection] | None = _about("In place of a topology.")
    slow: SlowSection | None = None


class MembersSection(Section):
    of: Text = _about("A PE, a module, a template, a catalog machine or a machine file.")
    count: Values = _about("A number, or a shape such as [2, 4].")
    using: Named | None = _about("Its arguments or parameters.", alias="with")


AnyLink = Annotated[LinkSection, _short_for("tier", LinkSection)]


class ModuleSection(MembersSection, PricedSection):
    members: list[Annotated[MembersSection, _short_for("of", MembersSection)]] | None = _about(
        "In place of `of`, where they differ."
    )
    link: AnyLink | None = None
    links: dict[str, AnyLink] | None = _about("Further links, by name.")
    switches: list[str] | None = _about("Names that wires may use as ends.")


class TemplateSection(ModuleSection):
    """A module that is built only where another names it."""

    arguments: Named | None = _about("Names and defaults, which `with` replaces.")


class ProtocolSection(Section):
    start: Figure = _about('Before any data moves, such as "5 us".')
    hop_latencies: Factor = _about("What one step takes, in units of the link's latency.")
    efficiency: Factor = _about("The share of the link's bandwidth that carries data.")
    gap_latencies: Factor = _about("The least time between a ring's steps; 0 by default.")


class ScalesSection(Section):
    fp16: Factor = None
    bf16: Factor = None
    fp32: Factor = None
    fp64: Factor = None
    fp8: Factor = _about("That of fp16 by default.")
    int8: Factor = _about("That of fp16 by default.")
    int4: Factor = _about("That of fp16 by default.")
    fp4: Factor = _about("That of fp16 by default.")


assert list(ScalesSection.model_fields) == list(VALUE_TYPES)


class CalibrationSection(Section):
    """What sonic calibrate found of a link or a PE."""

    error: Factor = _about("The relative error that about four measurements in five stay within.")
    bandwidth_scale: Factor = _about("Multiplies the bandwidth of a link, or of a PE's memory.")
    low_latency: ProtocolSection | None = _about("Of a link, for the smallest messages.")
    medium: ProtocolSection | None = _about("Of a link.")
    bulk: ProtocolSection | None = _about("Of a link, for the largest messages.")
    in_switch_reduction: Flag = _about("Of a link that does not say.")
    local_copy_scale: Factor = _about("Of NVLink: multiplies a PE's time to copy its own share.")
    compute_scale: ScalesSection | None = _about("Multiplies a PE's dense and 2:4 rates.")
    launch_scale: Factor = _about("Multiplies a PE's launch latency.")


class MachineFile(Section):
    """A machine for Sonic."""

    version: Annotated[object, WithJsonSchema({"enum": list(range(1, VERSION + 1))})]
    name: Text = _about("That of the file by default.")
    description: Text = None
    assumptions: list[str] | None = _about("Sentences repeated in every plan's explanation.")
    include: Values = _about("Files whose definitions this one uses.")
    parameters: Named | None = _about("Names and defaults, used as $name and changed by --set.")
    tiers: dict[str, TierSection] | None = None
    pe_types: dict[str, PETypeSection] | None = None
    templates: dict[str, TemplateSection] | None = None
    modules: dict[str, ModuleSection] | None = _about("The root is the one that no other contains.")
    calibration: dict[str, CalibrationSection] | None = _about("By link, as node.link, or by PE.")


_KEYS_OF_VERSION_3 = ("peer_to_peer", "gap_latencies", "local_copy_scale")


def least_version(keys: Mapping[str, Any]) -> int:
    """Returns the version for a file that Sonic writes: the oldest that has all of these keys."""
    modules = keys.get("modules", {}).values()
    links = (link for m in modules for link in (m.get("link", {}), *m.get("links", {}).values()))
    entries = keys.get("calibration", {}).values()
    protocols = (entry.get(name, ()) for entry in entries for name in NcclProtocols._fields)
    sections = (*links, *entries, *protocols)
    if any(key in section for section in sections for key in _KEYS_OF_VERSION_3):
        return 3
    pes = keys.get("pe_types", {}).values()
    owners = [owner for pe in pes for owner in (pe, *pe.get("compute", {}).values())]
    return 2 if any(t in owner.get("dense", ()) for owner in owners for t in NarrowType) else 1


def validate(document: Document) -> None:
    """Refuses a document whose version or keys are not those of a machine file."""
    if not isinstance(document.data, dict):
        raise document.error((), 'is not a machine file, which has "version" and "modules".')
    # A newer file may hold keys that this release does not know: its version is the real cause.
    version = document.data.get("version")
    if version is not None:
        number = int(version) if re.fullmatch(r"\d{1,9}", str(version)) else version
        check_version(number, newest=VERSION, kind="machine", where=document.source)
    elif set(document.data) <= set(MachineFile.model_fields):
        raise document.error(("version",), 'is missing. Begin with "version: 1".')
    elif "npus_count" in document.data:
        raise document.error((), "describes a network for ASTRA-sim. Use sonic machine import.")
    try:
        MachineFile.model_validate(document.data)
    except ValidationError as error:
        raise document.error(*first_mistake(error)) from None


class _SchemaGenerator(GenerateJsonSchema):
    """Publishes each class under its name without "Section"."""

    def normalize_name(self, name: str) -> str:
        return super().normalize_name(name).removesuffix("Section")


def json_schema() -> dict[str, Any]:
    """Returns the JSON schema that `sonic machine schema` prints."""
    schema = MachineFile.model_json_schema(schema_generator=_SchemaGenerator)
    for name, definition in schema["$defs"].items():
        definition["title"] = name
    return {"$schema": GenerateJsonSchema.schema_dialect} | schema
