#!/bin/sh
# Runs a script with a rank for each GPU of this host, or RANKS of them.
#
#   examples/one_host.sh examples/sharded_layer.py
set -eu

exec torchrun --nproc-per-node "${RANKS:-gpu}" \
    --master-addr 127.0.0.1 --master-port "${PORT:-29500}" "$@"
