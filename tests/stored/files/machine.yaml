version: 1
name: two-nodes
parameters:
  nodes: 2
pe_types:
  gpu:
    memory: {capacity: 80 GB, bandwidth: 3 TB/s}
    dense: {fp16: 900 TFLOP/s, bf16: 900 TFLOP/s, fp32: 60 TFLOP/s, fp64: 30 TFLOP/s}
    sm_count: 132
    launch_latency: 2 us
modules:
  node:
    of: gpu
    count: 2
    link: {topology: switch, kind: nvlink, bandwidth: 450 GB/s, latency: 2 us}
  cluster:
    of: node
    count: $nodes
    link: {topology: switch, kind: network, bandwidth: 10 Gb/s, ports: 2, latency: 20 us}
