#!/usr/bin/env bash
# Builds a manylinux_2_28 wheel into dist/, with the toolchain that the Makefile has put in $1 and the build folder $2.
set -euo pipefail
toolchain=$(realpath "$1")
build=$(realpath -m "$2")
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# The compiler's C library is glibc 2.28. Its C++ library is too new, so we link GCC 8's, and copy from the new one only
# what that lacks. Copying all of it would give the process two runtimes for exceptions, and ours pass through PyTorch.
export CXX=$toolchain/gcc/bin/$(uname -m)-conda-linux-gnu-g++
mkdir -p "$build/link" "$build/include"
echo "INPUT(\"$toolchain/oldest/lib/libstdc++.so.6\" \"$("$CXX" -print-file-name=libstdc++.a)\" -lgcc)" > "$build/link/libstdc++.so"
export LDFLAGS="-L$build/link -Wl,--exclude-libs,ALL"
# Debian keeps a part of Python's headers in this folder. The system's other headers must stay out of sight.
ln -sf "/usr/include/$(uname -m)-linux-gnu" "$build/include/"
export CXXFLAGS="-idirafter $build/include"
pip wheel --quiet --no-deps --no-build-isolation --config-settings build-dir="$build" --wheel-dir "$scratch/built" .

# OpenMP travels under its usual name, as in PyTorch's wheels, so a process loads one copy and has one pool of threads.
# auditwheel would rename it.
wheel unpack --dest "$scratch" "$scratch"/built/*.whl
package=$(echo "$scratch"/chanwise-*/chanwise)
cp "$toolchain/gcc/lib/libgomp.so.1" "$package/lib/"
cp "$toolchain/gcc/share/licenses/gcc/RUNTIME.LIBRARY.EXCEPTION" "$package"/../*.dist-info/licenses/
"${CXX%g++}strip" "$package"/lib/*.so*
patchelf --set-rpath '$ORIGIN/lib' "$package"/_core*.so
patchelf --set-rpath '$ORIGIN' "$package"/lib/*.so*
wheel pack --dest-dir "$scratch" "$package/.."

# With nothing left to copy in, this checks every symbol's version, and tags the wheel.
auditwheel repair --only-plat --plat "manylinux_2_28_$(uname -m)" --wheel-dir dist "$scratch"/*.whl
