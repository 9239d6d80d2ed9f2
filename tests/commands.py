"""Running the project's programs as a user does."""

import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
KILLS = int(os.environ.get("DIFFPOSE_KILLS", 2))  # how often the tests of faults kill each kind of work
TINY = "width=32, embedding_width=32, embedding_blocks=1, blocks=1, batch_size=32, calibrate=false"


def start(program, *arguments, **options):
    environment = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": ROOT} | options
    return subprocess.Popen([BIN / program, *map(str, arguments)], env=environment, start_new_session=True, **options)


def finish(process):
    """Its exit status and output."""
    output = process.communicate(timeout=900)[0]
    return process.returncode, output


def run(program, *arguments, **options):
    status, output = finish(start(program, *arguments, **options))
    assert status == 0, output
    return output


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found
