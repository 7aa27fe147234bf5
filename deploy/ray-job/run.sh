#!/usr/bin/env bash
# A Ray job's entrypoint. Ray's copy of the working folder is temporary and local to a node, while a run
# saves absolute paths that every node opens, also after a restart. So the job runs from shared storage.
set -euo pipefail
folder=${1:?usage: run.sh SHARED_FOLDER [key=value ...]}
shift

# Equal files stay untouched, as a job may be reading them. One that differs is moved aside, never lost.
replaced=$folder/.replaced/$(date -u +%Y%m%dT%H%M%SZ)-$$
find . ! -type d -print0 | while IFS= read -r -d '' file; do
  cmp -s "$file" "$folder/$file" && continue
  if [ -e "$folder/$file" ]; then
    mkdir -p "$(dirname "$replaced/$file")"
    mv "$folder/$file" "$replaced/$file"
    echo "moved the earlier $file to $replaced"
  fi
  mkdir -p "$(dirname "$folder/$file")"
  cp -P "$file" "$folder/$file"
done
exec paceline run "$folder/job.yaml" "$@"
