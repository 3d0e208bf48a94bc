"""The `serving` key of a model's plan file. Its predictions are stored, and not made afresh."""

from dataclasses import asdict
from typing import Annotated, Any

from pydantic import Field

from sonic.core.dtypes import NarrowType
from sonic.core.errors import SonicError
from sonic.planner.ir.files.records import Amount, Bytes, Indices, Length, Record
from sonic.planner.ir.verification import LayoutFault
from sonic.planner.serving.options import SERVING_KEYS, ServingOptions
from sonic.planner.serving.result import Degrees, Replica, RunnerUp, Serving

_Positive = Annotated[Amount, Field(gt=0)]


class _ReplicaRecord(Record):
    stages: tuple[Indices, ...]
    stage_layers: tuple[Length, ...]
    users: Length
    running: Length


class _DegreesRecord(Record):
    tp: Length
    pp: Length
    ep: Length
    dp: Length


class _RunnerUpRecord(_DegreesRecord):
    tokens_per_second: Amount
    ttft_seconds: Amount
    tpot_seconds: Amount
    reason: str


class ServingRecord(_DegreesRecord):
    users: Length
    ttft_seconds: Amount
    tpot_seconds: Amount
    request_seconds: _Positive
    tokens_per_second: _Positive
    tokens_per_second_per_pe: Amount
    tokens_per_second_per_user: Amount
    max_users: Bytes
    kv_bytes: Bytes
    cost_per_million_tokens: Amount | None
    joules_per_token: Amount | None
    price: Amount
    watts: Amount
    ttft_range: tuple[Amount, Amount]
    tpot_range: tuple[Amount, Amount]
    request_range: tuple[Amount, Amount]
    tokens_per_second_range: tuple[Amount, Amount]
    hypothetical: bool
    activations: NarrowType | None
    asked: dict[str, Any]
    replicas: list[_ReplicaRecord]
    prefill_parts: dict[str, Amount]
    decode_parts: dict[str, Amount]
    runners_up: list[_RunnerUpRecord]

    @classmethod
    def of_serving(cls, serving: Serving) -> "ServingRecord":
        return cls.of(
            serving,
            asked=asdict(serving.asked),
            replicas=[_ReplicaRecord.of(one) for one in serving.replicas],
            runners_up=[_RunnerUpRecord.of(one, one.degrees) for one in serving.runners_up],
        )

    def to_serving(self, pe_count: int) -> Serving:
        """Builds the result. It raises `LayoutFault` unless that suits a machine of so many PEs."""
        if unknown := self.asked.keys() - SERVING_KEYS:
            raise LayoutFault("serving", f'has the unknown option "{min(unknown)}".')
        try:
            asked = ServingOptions.parse(**self.asked)
        except SonicError as error:
            raise LayoutFault("serving", f"has options that cannot be: {error}") from None
        serving = self.to(
            Serving,
            asked=asked,
            replicas=tuple(one.to(Replica) for one in self.replicas),
            runners_up=tuple(
                one.to(RunnerUp, degrees=Degrees(one.tp, one.pp, one.ep, one.dp))
                for one in self.runners_up
            ),
        )
        sizes = {
            (len(stage), len(one.stages), len(one.stage_layers), len(serving.replicas))
            for one in serving.replicas
            for stage in one.stages
        }
        is_whole = asked is not None and sizes == {(self.tp, self.pp, self.pp, self.dp)}
        pes = set(serving.pes)
        if not is_whole or len(pes) != serving.pe_count or max(pes) >= pe_count:
            raise LayoutFault("serving", "has replicas that do not suit its degrees and machine.")
        return serving
