"""Writes ucm/daemon/protocol/v1 from proto/. With --check, fails if what is there is stale."""

import re
import sys
import tempfile
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = "ucm.daemon.protocol.v1"  # the .proto files keep their own path, by which clients import them

# Engines pin protobuf. The rest of the generated code runs on older releases than the one that wrote it.
_VERSION_CHECK = re.compile(r"^from .* import runtime_version .*?\n|^_runtime_version\.\w+\([^)]*\)\n", re.MULTILINE)


def generated() -> dict[Path, str]:
    with tempfile.TemporaryDirectory() as out:
        sources = map(str, sorted((ROOT / "proto").rglob("*.proto")))
        if protoc.main(["protoc", f"-I{ROOT / 'proto'}", f"--python_out={out}", f"--pyi_out={out}", *sources]):
            sys.exit("protoc failed")
        folder = ROOT.joinpath(*PACKAGE.split("."))
        return {folder / path.name: _adapted(path.read_text()) for path in Path(out).rglob("*.py*")}


def _adapted(code: str) -> str:
    return _VERSION_CHECK.sub("", code).replace("ucm.daemon.v1", PACKAGE)


def main() -> None:
    for path, text in generated().items():
        if sys.argv[1:] != ["--check"]:
            path.write_text(text)
        elif not path.exists() or path.read_text() != text:
            sys.exit(f"{path.relative_to(ROOT)} is stale: run tools/generate_proto.py")


if __name__ == "__main__":
    main()
