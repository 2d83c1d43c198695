#!/usr/bin/env bash
# Train on several nodes: run_cluster_horovod_train.sh WORLD_SIZE SNAPSHOT HOST,HOST,... PYTHON
# The first host is this one. The others need ssh without a password and the same PYTHON, but no shared folder.
set -euo pipefail
if [ $# -ne 4 ]; then
    echo "usage: $0 WORLD_SIZE SNAPSHOT HOST,HOST,... PYTHON" >&2
    exit 2
fi
world=$1 snapshot=$2 python=$4
IFS=, read -r -a hosts <<<"$3"

# These go to the other hosts' shells as they are.
for word in "${hosts[@]}" "$python"; do
    if [[ ! $word =~ ^[A-Za-z0-9/][A-Za-z0-9._/+@-]*$ ]]; then
        echo "Horovod cannot use '$word' on a cluster: a host or the interpreter's path must be a plain word" >&2
        exit 2
    fi
done

folder=$(mktemp -d /tmp/vega-XXXXXXXXXX)
trap 'rm -rf "$folder"' EXIT
cp "$snapshot" "$folder/snapshot.pkl"
receive="umask 077 && mkdir -p $folder && test -O $folder && cat >$folder/new && mv $folder/new $folder/snapshot.pkl"

slots=
for index in "${!hosts[@]}"; do
    host=${hosts[index]}
    slots+=${slots:+,}$host:$(((world + ${#hosts[@]} - 1 - index) / ${#hosts[@]}))
    if [ "$index" -gt 0 ] &&
        ! said=$(ssh -o BatchMode=yes -o ConnectTimeout=10 -o StrictHostKeyChecking=accept-new -- "$host" \
            "test -x $python || { echo it has no $python; exit 1; }; $receive" <"$snapshot" 2>&1); then
        echo "cannot use the host $host: ${said//$'\n'/ }" >&2
        exit 1
    fi
done

"$python" -P -m vega.horovod.start "$folder/snapshot.pkl" "$slots" --remove
