"""What other users can read of a running command."""

import subprocess
import sys
from pathlib import Path

from tests.support import servers
from tests.support.faults import eventually


def test_secrets_in_flags_leave_the_command_line(tmp_path):
    (port,) = servers.free_ports(1)
    kept = ["serve", "--listen=127.0.0.1:0", "--host-size", "1MiB", "--remote", f"file://{tmp_path}"]
    url, token = f"valkey://:hunter2@127.0.0.1:{port}", "the-token=of-a-tenant"
    command = [sys.executable, "-m", "ucm", *kept, f"--remote={url}", "--token", token]
    with (log := tmp_path / "log").open("w") as errors, subprocess.Popen(command, stderr=errors) as daemon:
        try:
            eventually(lambda: "listening" in log.read_text())
            shown = Path(f"/proc/{daemon.pid}/cmdline").read_text().split("\0")[3:-1]
        finally:
            daemon.kill()
    assert shown == [*kept, f"--remote={'*' * len(url)}", "--token", "*" * len(token)]
