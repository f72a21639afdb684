"""Fresh interpreters, for what a test's own process cannot show."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import bbrt


def run_python(code, *arguments):
    """What the code prints. It must succeed, and write nothing to standard error."""
    environment = os.environ | {"PYTHONPATH": str(Path(bbrt.__file__).parents[1])}
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return done.stdout
