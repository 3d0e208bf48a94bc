import pytest

from sonic import Machine
from sonic.topologies.importers.detect import import_machine

TWO_NODES = """\
version: 1
name: two-nodes
modules:
  node:
    of: h100-sxm
    count: 8
    link: {topology: switch, bandwidth: 450 GB/s, latency: 2 us}
  cluster:
    of: node
    count: 2
    link: {topology: switch, bandwidth: 400 Gb/s, ports: 8, latency: 5 us}
"""


@pytest.fixture
def load(tmp_path):
    """Loads text as a machine file, by default TWO_NODES with one piece of it replaced."""

    def load(old="", new="", *, text=TWO_NODES, encoding="utf-8"):
        assert old in text
        path = tmp_path / "cluster.yaml"
        path.write_bytes(text.replace(old, new, 1).encode(encoding))
        return Machine.load(path)

    return load


@pytest.fixture
def imported(tmp_path):
    def imported(content, pe=None, encoding="utf-8"):
        source = tmp_path / "dump"
        source.write_bytes(content.encode(encoding))
        (tmp_path / "out.yaml").write_text(import_machine(source, pe=pe))
        return Machine.load(tmp_path / "out.yaml")

    return imported
