#!/usr/bin/env bash
# A Ray job's entrypoint. Ray's copy of the working folder is temporary and local to a node, while a run
# saves absolute paths that every node opens, also after a restart. So the job runs from shared storage.
set -euo pipefail
folder=${1:?usage: run.sh SHARED_FOLDER [key=value ...]}
shift

mkdir -p "$folder"
cp -R . "$folder"
exec paceline run "$folder/job.yaml" "$@"
