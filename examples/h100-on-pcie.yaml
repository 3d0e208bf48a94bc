version: 1
name: h100-on-pcie
description: The GPUs of a dgx-h100, joined by PCIe 5.0 x16 in place of NVLink
modules:
  node:
    of: h100-sxm
    count: 8
    # 16 lanes × 32 Gb/s × 128/130 for the line code. The latency is that of pcie-l40sx8.
    link: {kind: pcie, bandwidth: 63 GB/s, latency: 5 us}
