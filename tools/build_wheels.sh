#!/bin/sh
# Builds the source archive and a manylinux wheel for each processor, into dist/. It needs micromamba, and no container.
# The compilers link against an old glibc, and auditwheel tags each wheel by the symbols that it really needs.
set -eu
cd "$(dirname "$0")/.."

glibc=2.28
tools="$PWD/build/wheel-tools-$glibc"
if [ ! -x "$tools/bin/auditwheel" ]; then
    micromamba create --quiet --yes --prefix "$tools" --override-channels --channel conda-forge \
        python=3.11 python-build setuptools auditwheel patchelf \
        gcc_impl_linux-64=14 "sysroot_linux-64=$glibc" gcc_impl_linux-aarch64=14 "sysroot_linux-aarch64=$glibc"
fi
export PATH="$tools/bin:$PATH"
export CFLAGS="-DNDEBUG -fwrapv" CPPFLAGS="" LDFLAGS="" # the builder's own, such as -march=native, must not reach users

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

for processor in x86_64 aarch64; do
    compiler="$processor-conda-linux-gnu-gcc"
    # Python's link command and conda's specs file would each write this machine's folders into the modules' search path.
    "$compiler" -dumpspecs >"$scratch/built-in.specs"
    export CC="$compiler" LDSHARED="$compiler -shared -pthread -specs=$scratch/built-in.specs"
    # It builds the wheel from the source archive, so no stale file of the checkout gets in.
    _PYTHON_HOST_PLATFORM="linux-$processor" pyproject-build --quiet --no-isolation --outdir "$scratch/$processor"
    auditwheel repair --wheel-dir "$scratch/dist" "$scratch/$processor"/*.whl
done

mkdir -p dist
rm -f dist/ucm_kv-*
cp "$scratch"/dist/*.whl "$scratch"/x86_64/*.tar.gz dist
ls dist/ucm_kv-*
