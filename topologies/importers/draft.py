"""A machine file in the making, with a comment on each figure that was not in the source."""

from dataclasses import dataclass, field

from sonic.topologies.language.schema import VERSION
from sonic.topologies.language.writing import Noted, block


def assumed(value: object, why: str = "") -> Noted:
    return Noted(value, f"assumed: {why}" if why else "assumed")


def rate(bytes_per_s: float) -> str:
    return f"{bytes_per_s / 1e9:.10g} GB/s"


@dataclass
class Draft:
    origin: str
    assumptions: list[str] = field(default_factory=list)
    parameters: dict[str, object] = field(default_factory=dict)
    pe_types: dict[str, object] = field(default_factory=dict)
    modules: dict[str, object] = field(default_factory=dict)

    def text(self, name: str) -> str:
        keys = {
            "version": VERSION,
            "name": name,
            "description": self.origin,
            "assumptions": list(dict.fromkeys(self.assumptions)),
            "parameters": self.parameters,
            "pe_types": self.pe_types,
            "modules": self.modules,
        }
        head = '# Figures marked "assumed" are not in the source. Correct those that you know.'
        return "\n".join([head, *block({k: v for k, v in keys.items() if v}, ""), ""])
