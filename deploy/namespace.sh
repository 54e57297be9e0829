#!/bin/sh
# Make the namespace, and wait until it can be used. It runs at every start.
set -eu

for _ in $(seq 60); do
    # A list, since the server's caches learn of a namespace some seconds after it is made.
    temporal workflow list --namespace default --limit 1 >/dev/null && exit 0
    # A finished run can be read, and its id is taken, for as long as it is retained.
    temporal operator namespace create --namespace default --retention 90d || true
    sleep 1
done
echo "The namespace 'default' could not be made at $TEMPORAL_ADDRESS." >&2
exit 1
