"""The records of one run, as its folder keeps them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from sonic.bench.alignment.records import Gemm, Sdpa, WholeLayer
from sonic.core.errors import SonicError
from sonic.core.files import write_atomically

Record = TypeVar("Record", Gemm, Sdpa, WholeLayer)

GROUPS = ("gemm", "sdpa", "layers")


@dataclass(frozen=True)
class Findings:
    gemm: list[Gemm] = field(default_factory=list)
    sdpa: list[Sdpa] = field(default_factory=list)
    layers: list[WholeLayer] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> "Findings":
        gemm, sdpa, layers = paths = [_file(folder, group) for group in GROUPS]
        if not any(path.is_file() for path in paths):
            raise SonicError(f"{folder}: has no {gemm.name}. Give the folder of one run.")
        return cls(_read(gemm, Gemm), _read(sdpa, Sdpa), _read(layers, WholeLayer))

    def write(self, folder: Path) -> None:
        for group in GROUPS:
            lines = ",\n".join(record.model_dump_json() for record in getattr(self, group))
            write_atomically(_file(folder, group), f"[\n{lines}\n]\n")

    @property
    def wrong(self) -> list[str]:
        records: list[Gemm | Sdpa | WholeLayer] = [*self.gemm, *self.sdpa, *self.layers]
        return [one.model_dump_json(exclude={"times"}) for one in records if one.is_wrong]


def _file(folder: Path, group: str) -> Path:
    return folder / f"{group}_results.json"


def _read(path: Path, kind: type[Record]) -> list[Record]:
    try:
        text = path.read_bytes() if path.exists() else b"[]"
        return TypeAdapter(list[kind]).validate_json(text)  # type: ignore[valid-type]
    except OSError as error:
        raise SonicError(f"{path}: cannot read it: {error.strerror}.") from error
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the file"
        raise SonicError(f"{path}: {where}: {first['msg']}. Run the benchmark again.") from None
