"""The one results writer: a folder for each run of a benchmark."""

import json
import os
import platform
import subprocess
from datetime import UTC, datetime
from pathlib import Path

import torch

from sonic.core.errors import SonicError
from sonic.core.files import write_atomically
from sonic.measure.versions import DISTRIBUTION, installed_version


class Results:
    """`root/benchmark/timestamp/`, which starts out with config.json and env.json."""

    def __init__(self, root: str | os.PathLike[str], benchmark: str, config: object) -> None:
        stamp = datetime.now(UTC).strftime("%Y-%m-%dT%H-%M-%S.%f")[:-3]
        self.folder = Path(root, benchmark, stamp)
        try:
            (self.folder / "plots").mkdir(parents=True)
        except OSError as error:
            raise SonicError(
                f"{self.folder}: cannot create it: {error.strerror}. Choose another folder."
            ) from error
        self.write("config", config)
        self.write("env", environment())

    def write(self, name: str, data: object) -> None:
        write_atomically(self.folder / f"{name}.json", json.dumps(data, indent=1) + "\n")

    def append(self, name: str, record: object) -> None:
        """Adds a line of JSON at once, so that a run that is killed keeps what it measured."""
        with (self.folder / f"{name}.jsonl").open("a") as file:
            file.write(json.dumps(record) + "\n")

    def write_plot(self, name: str, png: bytes) -> None:
        write_atomically(self.folder / "plots" / f"{name}.png", png)


def environment() -> dict[str, object]:
    """What a timing depends on besides the code."""
    cudnn = torch.backends.cudnn
    found: dict[str, object] = {
        "system": platform.platform(),
        "python": platform.python_version(),
        **{name: installed_version(name) for name in (DISTRIBUTION, "torch", "triton")},
        "cuda": torch.version.cuda,
        "tf32": torch.backends.cuda.matmul.fp32_precision,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "cudnn": {
            "version": cudnn.version(),
            "enabled": cudnn.enabled,
            "benchmark": cudnn.benchmark,
            "deterministic": cudnn.deterministic,
            "tf32": cudnn.fp32_precision,
        },
        "gpu": None,
        "driver": None,
    }
    if torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties()
        found |= {
            "gpu": gpu.name,
            "driver": _driver(),
            "sm_count": gpu.multi_processor_count,
            "l2_bytes": gpu.L2_cache_size,
            "cusparselt": torch.backends.cusparselt.version(),
        }
    return found


def _driver() -> str | None:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return None
    return answer.stdout.partition("\n")[0].strip()
