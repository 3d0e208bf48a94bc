#!/bin/sh
# Run on each of two hosts, with its number and the first host's address.
#
#   first$  examples/two_hosts.sh 0 first.example examples/sharded_layer.py
#   second$ examples/two_hosts.sh 1 first.example examples/sharded_layer.py
#
# The first host gets the lower ranks, as the first node of a machine file has the lower PEs.
# Where a host has several interfaces, name one in NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME.
set -eu

host=${1:?give the number of this host, 0 or 1}
first=${2:?give the address of host 0}
shift 2
exec torchrun --nnodes 2 --node-rank "$host" --nproc-per-node "${RANKS:-gpu}" \
    --master-addr "$first" --master-port "${PORT:-29500}" "$@"
