#!/usr/bin/env bash
# Installs the libraries from the build folder $1, and builds and runs a copy of the examples against them and against
# the installed Python package.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

cmake --install "$1" --component cpp --prefix "$scratch/staged" > /dev/null
mv "$scratch/staged" "$scratch/prefix"  # an installation may be moved
cp -r "$(dirname "$0")/../examples" "$scratch/source"
cd "$scratch"

build() {
  cmake -S "source/$1" -B "$2" -G Ninja --log-level=WARNING "$3"
  cmake --build "$2"
}

blur() { "$1" | grep "corner 4, edge 6, inside 9"; }

build cpp cpp -DCMAKE_PREFIX_PATH="$scratch/prefix"
cpp/on_threads
if [[ -x cpp/on_stream ]] && nvidia-smi &> /dev/null; then cpp/on_stream; fi

include=$(python -c "import chanwise; print(chanwise.get_include())")
wheel=$(python -c "import chanwise; print(chanwise.get_library_dir())")
"${CXX:-c++}" -std=c++17 -pedantic-errors -fsyntax-only -xc++ "$include/chanwise/chanwise.h"
for lib in "$wheel" "$(dirname "$(find "$scratch/prefix" -name libchanwise.so)")"; do
  rm -rf c
  build c c -Dchanwise_DIR="$lib/cmake/chanwise"
  blur c/blur
  read -ra flags <<< "$(PKG_CONFIG_PATH=$lib/pkgconfig pkg-config --cflags --libs chanwise)"
  "${CC:-cc}" -std=c99 -pedantic-errors -Wall -Wextra -Werror source/c/blur.c "${flags[@]}" -Wl,-rpath,"$lib" -o blur
  blur ./blur
done

# The Python tests run this program on a package. Here it need only link, and say how it is used.
libtorch=$(python -c "import torch; print(torch.__path__[0])")
build libtorch libtorch -DCMAKE_PREFIX_PATH="$libtorch;$scratch/prefix"
ldd libtorch/run_package | grep "libchanwise_torch.* => $scratch/prefix"
{ libtorch/run_package || true; } 2>&1 | grep "^usage"
