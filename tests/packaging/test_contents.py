"""What setuptools puts into a wheel. An editable install would hide a missing package or data file."""

import subprocess
import sys

from tests.support.faults import ROOT
from ucm.base.version import VERSION

FOLDERS = {"ucm": "ucm", "connectors": "ucm/connectors", "storage_backends": "ucm/storage_backends"}
UNSHIPPED_SUFFIXES = (".c", ".h", ".pyc", ".so")


def files_under(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix not in UNSHIPPED_SUFFIXES)
    return {str(path.relative_to(folder)) for path in files}


def test_a_wheel_gets_every_module_and_data_file_and_the_codes_version(tmp_path):
    command = [sys.executable, "setup.py", "--quiet", "egg_info", "--egg-base", tmp_path]
    subprocess.run([*command, "build_py", "--build-lib", tmp_path / "wheel"], cwd=ROOT, check=True)

    sources = {f"{shipped}/{file}" for folder, shipped in FOLDERS.items() for file in files_under(ROOT / folder)}
    assert files_under(tmp_path / "wheel") == sources
    assert f"\nVersion: {VERSION}\n" in (tmp_path / "ucm_kv.egg-info/PKG-INFO").read_text()
