"""Writes topology dumps as the tools print them, and reads what an import made of them."""

PAIRS = """\
\tGPU0\tGPU1\tGPU2\tGPU3\tNIC0\tNIC1\tCPU Affinity\tNUMA Affinity
GPU0\t X \tNV4\tNODE\tNODE\tPIX\tNODE\t0-15\t0
GPU1\tNV4\t X \tNODE\tNODE\tPIX\tNODE\t0-15\t0
GPU2\tNODE\tNODE\t X \tNV4\tNODE\tPXB\t0-15\t0
GPU3\tNODE\tNODE\tNV4\t X \tNODE\tPXB\t0-15\t0
NIC0\tPIX\tPIX\tNODE\tNODE\t X \tNODE
NIC1\tNODE\tNODE\tPXB\tPXB\tNODE\t X
"""
GEN4 = 'link_speed="16.0 GT/s PCIe" link_width="16"'
XML = f"""\
<?xml version="1.0"?>
<!-- <system> in a comment -->
<system version="1">
  <cpu numaid="0">
    <pci busid="0000:10:00.0" class="0x060400" link_speed="8 GT/s" link_width="8">
      <pci busid="0000:11:00.0" class="0x030200" device="0x26b9" {GEN4}/>
      <pci busid="0000:12:00.0" class="0x030200" device="0x26b9" {GEN4}/>
    </pci>
    <pci busid="0000:20:00.0" class="0x030000" vendor="0x10de" device="0x2684" {GEN4}/>
    <pci busid="0000:30:00.0" class="0x030000" vendor="0x1a03"/>
  </cpu>
</system>
"""
ASTRA = (
    "topology: [ Switch, Ring ]\nnpus_count: [ 4, 3 ]\nbandwidth: [ 30, 50.0 ]\nlatency: [ 1, 9 ]"
)


def table(*rows):
    return "\n".join(f"GPU{gpu} {row}" for gpu, row in enumerate(rows))


def switched(gpus, cell="NV18", tail=lambda gpu: "0-55 0 N/A"):
    rows = (["X" if a == b else cell for b in range(gpus)] + [tail(a)] for a in range(gpus))
    return table(*map(" ".join, rows)) + "\n"


def names(machine):
    return [pe.name for pe in machine.pes]


def remarks(machine):
    return " ".join(machine.definition.assumptions)


def amd(diagonal, cell, label="GPU{}".format, gpus=4):
    rows = ([diagonal if a == b else cell(a, b) for b in range(gpus)] for a in range(gpus))
    header = " ".join(map(label, range(gpus)))
    return f"{header}\n" + "".join(f"{label(n)}  {'  '.join(row)}\n" for n, row in enumerate(rows))


XGMI = amd("0", lambda a, b: "XGMI")
T400 = "NVIDIA T400 4GB"
RTX_5090 = "NVIDIA GeForce RTX 5090"


def host(gpus, links=None, cell="PHB"):
    """Returns `nvidia-smi -L` and a matrix, in which `links` has the cells of some pairs."""
    count = range(len(gpus))
    cells = {(a, a): "X" for a in count} | (links or {})
    rows = (" ".join(cells.get((min(a, b), max(a, b)), cell) for b in count) for a in count)
    return "".join(f"GPU {n}: {gpu} (UUID: GPU-0)\n" for n, gpu in enumerate(gpus)) + table(*rows)
