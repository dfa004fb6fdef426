#!/usr/bin/env bash
# Installs each argument, a wheel, an sdist or a git URL, into an empty environment outside the checkout, and runs a
# benchmark there.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
bin=$scratch/bin

for package in "$@"; do
  echo "== $package"
  "${PYTHON:-python3}" -m venv --clear "$scratch"
  "$bin/pip" install --quiet "$package"
  if nvidia-smi &> /dev/null; then "$bin/pip" install --quiet "chanwise[cuda]"; fi
  (
    cd "$scratch"/lib/*/site-packages/chanwise
    ls _core.pyi py.typed include/chanwise/{chanwise,torch}.h lib/libchanwise{,_torch}.so > /dev/null
    if [[ $package == *manylinux* ]]; then
      # It must need neither the system's OpenMP nor the compiler's folder.
      for library in _core*.so lib/libchanwise*.so; do ldd "$library" | grep "libgomp.so.1 => $PWD/" > /dev/null; done
    fi
  )
  (cd "$scratch" && "$bin/chanwise" bench --quick)
done
