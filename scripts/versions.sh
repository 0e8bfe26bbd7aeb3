#!/bin/sh
# Make a virtual environment with the oldest or the newest versions that pyproject.toml admits.
# Usage: scripts/versions.sh oldest|newest FOLDER
set -eu

case "$#:${1-}" in
2:oldest) resolution=lowest-direct ;;
2:newest) resolution=highest ;;
*) echo "usage: $0 oldest|newest FOLDER" >&2 && exit 2 ;;
esac
project="$(dirname "$0")/.."
python="$2/bin/python"

# pip cannot resolve to lower bounds, and uv can.
test -x "$2/bin/uv" || { python3 -m venv "$2" && "$python" -m pip install --quiet uv; }
"$2/bin/uv" pip compile --quiet --python "$python" --resolution "$resolution" --only-binary :all: \
    --extra lab --extra liger --extra models --extra slurm "$project/pyproject.toml" >"$2/versions.txt"
# The tools of the dev extra have no lower bounds to test.
"$2/bin/uv" pip install --quiet --python "$python" --upgrade -r "$2/versions.txt" -e "$project[dev]"
grep -E '^(torch|triton)==' "$2/versions.txt"
