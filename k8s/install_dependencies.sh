#!/bin/sh
# Install an image's dependencies, given only pyproject.toml and requirements/. Arguments are passed to `pip install`.
set -eu
cd "$(dirname "$0")"

if [ -n "${TORCH_INDEX:-}" ]; then
    pip install --index-url "$TORCH_INDEX" "$(grep '^torch==' requirements/cpu.txt)"
fi

# pip cannot install only a project's dependencies, so install the project with no modules, and then remove it.
mkdir src
touch README.md LICENSE
pip install '.[delta,s3,serve]' "$@"
pip uninstall --yes chronorec
pip check
