import json
import os
import subprocess
import sys


def run_ucm(*arguments, status=0, stdin="", **environment):
    done = subprocess.run(
        [sys.executable, "-m", "ucm", *map(str, arguments)],
        input=stdin,
        capture_output=True,
        text=True,
        timeout=280,
        env=os.environ | environment,
    )
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done


def ucm_json(*arguments, **options):
    return json.loads(run_ucm(*arguments, "--json", **options).stdout)
