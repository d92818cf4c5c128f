"""Installs the peers from their makers' packages, apart from UCM: Huawei's package imports as `ucm` too."""

import subprocess
import sys
from pathlib import Path

_REQUIREMENTS = Path(__file__).parents[2] / "requirements"
# Their own lists of dependencies would bring CUDA.
_WITHOUT_DEPENDENCIES = "lmcache==0.5.6", "mooncake-transfer-engine-non-cuda==0.3.13.post1"
_HUAWEI = "uc-manager-cuda-cu130==0.8.1", "numpy", "pyyaml", "prometheus_client", "pybind11<3"
_PROGRAMS = "valkey-server=9.1", "rdma-core", "python=3.12", "pip"  # Mooncake links rdma-core; Huawei's needs 3.12


def install(home: Path) -> None:
    if (done := home / ".installed").exists():
        return
    _run("micromamba", "create", "--quiet", "--yes", "--prefix", home / "conda", "--channel", "conda-forge", *_PROGRAMS)
    _run(home / "conda/bin/python", "-m", "pip", "install", "--quiet", *_HUAWEI)
    _run(sys.executable, "-m", "venv", home / "venv")
    _run(home / "venv/bin/pip", "install", "--quiet", "--no-compile", "-r", _REQUIREMENTS / "peers.txt")
    _run(home / "venv/bin/pip", "install", "--quiet", "--no-compile", "--no-deps", *_WITHOUT_DEPENDENCIES)
    (libraries := home / "libraries").mkdir(exist_ok=True)  # all of conda's would replace the system's
    for pattern in ("libibverbs.so*", "libmlx5.so*", "librdmacm.so*", "libnl-*.so*"):
        for library in (home / "conda/lib").glob(pattern):
            (libraries / library.name).unlink(missing_ok=True)
            (libraries / library.name).symlink_to(library)
    done.touch()


def _run(*command: object) -> None:
    subprocess.run([*map(str, command)], check=True, stdout=sys.stderr)
