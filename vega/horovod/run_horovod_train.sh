#!/usr/bin/env bash
# Train on this node: run_horovod_train.sh WORLD_SIZE SNAPSHOT HOSTS PYTHON
set -euo pipefail
if [ $# -ne 4 ]; then
    echo "usage: $0 WORLD_SIZE SNAPSHOT HOSTS PYTHON" >&2
    exit 2
fi
world=$1 snapshot=$2 host=$3 python=$4

exec "$python" -P -m vega.horovod.start "$snapshot" "$host:$world"
