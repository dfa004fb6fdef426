#!/usr/bin/env bash
# Installs the last commit in each way that users do, each into an empty environment, and runs a benchmark there.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

new_environment() {
  rm -rf environment
  "${PYTHON:-python3}" -m venv environment
}

git clone --quiet "$root" clone
new_environment
environment/bin/pip install --quiet build
environment/bin/python -m build --sdist --wheel --outdir dist clone > build.log || { cat build.log; exit 1; }
du -h dist/*

for package in dist/*.whl dist/*.tar.gz "git+file://$root"; do
  echo "== $package"
  new_environment
  environment/bin/pip install --quiet "$package"
  test -f environment/lib/*/site-packages/chanwise/_core.pyi -a -f environment/lib/*/site-packages/chanwise/py.typed
  test -f environment/lib/*/site-packages/chanwise/include/chanwise/chanwise.h
  test -f environment/lib/*/site-packages/chanwise/lib/libchanwise.so
  if nvidia-smi &> /dev/null; then environment/bin/pip install --quiet "chanwise[cuda]"; fi
  environment/bin/chanwise bench --quick
done
