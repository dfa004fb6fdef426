#!/usr/bin/env bash
# Installs the C++ library from the build folder $1, and builds and runs a copy of the examples against it.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

cmake --install "$1" --component cpp --prefix "$scratch/staged" > /dev/null
mv "$scratch/staged" "$scratch/prefix"  # an installation may be moved
cp -r "$(dirname "$0")/../examples/cpp" "$scratch/source"
cmake -S "$scratch/source" -B "$scratch/build" -G Ninja --log-level=WARNING -DCMAKE_PREFIX_PATH="$scratch/prefix"
cmake --build "$scratch/build"

"$scratch/build/on_threads"
if [[ -x $scratch/build/on_stream ]] && nvidia-smi &> /dev/null; then "$scratch/build/on_stream"; fi
