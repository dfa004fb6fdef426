#!/usr/bin/env bash
# Installs the Debian packages that the build lacks, or names them if this user may not. With --tests, also GoogleTest
# and pkg-config.
# With --aarch64, also a cross-compiler, an emulator and the sources of GoogleTest. With --fuzz, also libFuzzer.
# It probes for the tools themselves, so a compiler or a Python from another source will do.
set -euo pipefail

python=${PYTHON:-python3}
read -ra compiler <<<"${CXX:-c++}"
missing=()

need() {
  local package=$1
  shift
  "$@" &>/dev/null || missing+=("$package")
}

has_header() { "${compiler[@]}" -std=c++20 -E -x c++ - <<<"#include <$1>"; }

need g++ has_header span
need python3-venv "$python" -c 'import ensurepip'
need python3-dev "$python" -c 'import sysconfig; open(sysconfig.get_path("include") + "/Python.h")'
if [[ ${1:-} == --tests ]]; then
  need libgtest-dev has_header gtest/gtest.h
  need libgmock-dev has_header gmock/gmock.h
  need pkg-config pkg-config --version
elif [[ ${1:-} == --fuzz ]]; then
  need clang-19 "$FUZZ_CXX" --version
  need libclang-rt-19-dev "$FUZZ_CXX" -fsanitize=fuzzer,address -o /dev/null -x c++ - <<<'extern "C" void LLVMFuzzerTestOneInput() {}'
elif [[ ${1:-} == --aarch64 ]]; then
  need g++-aarch64-linux-gnu aarch64-linux-gnu-g++ --version
  need qemu-user qemu-aarch64 --version
  need googletest test -d /usr/src/googletest
fi
((${#missing[@]} > 0)) || exit 0

as_root=()
((EUID == 0)) || as_root=(sudo --non-interactive)
if ! "${as_root[@]}" apt-get --version &>/dev/null; then
  echo "These Debian packages are missing: ${missing[*]}" >&2
  echo "Install them (sudo apt-get install ${missing[*]}), or your system's equivalents, and try again." >&2
  exit 1
fi
"${as_root[@]}" apt-get update
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install --yes "${missing[@]}"
