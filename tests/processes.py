"""Runs Python in another process, against this checkout, whether or not it is installed."""

import os
import subprocess
import sys

from tests.conftest import ROOT


def environment(**variables):
    importable = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": importable, **variables}


def python(*arguments, **variables):
    return output_of(sys.executable, *arguments, **variables)


def output_of(*command, timeout_s=400, **variables):
    """The standard output of a run that must succeed."""
    done = subprocess.run(
        list(map(str, command)),
        cwd=ROOT,
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=timeout_s,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
