"""Running the project's programs: in a new process as a user does, or in this one, which saves importing torch."""

import os
import subprocess
import sys
import time
from concurrent.futures import Future
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from io import BytesIO, TextIOWrapper
from pathlib import Path
from unittest.mock import patch

import matplotlib.pyplot as plt
import papermill.cli
from papermill.engines import Engine, papermill_engines

from diffpose.cli.app import main
from diffpose.support.files import home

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


@contextmanager
def captured():
    """Standard output and error, together as bytes."""
    stream = TextIOWrapper(BytesIO(), encoding="utf-8", write_through=True)
    with redirect_stdout(stream), redirect_stderr(stream):
        yield stream.buffer
    stream.detach()  # or collecting the stream would close the bytes


def diffpose_here(*arguments):
    """The exit status and output of the `diffpose` command, run in this process."""
    status = 0
    with patch("sys.argv", ["diffpose", *map(str, arguments)]), captured() as output:
        try:
            main()
        except SystemExit as stop:
            status = stop.code or 0
        if isinstance(status, str):  # Python prints such a status, and exits with 1
            print(status)
            status = 1
    return status, output.getvalue().decode()


def run_diffpose(*arguments):
    """The output of a `diffpose` command that must succeed, run in this process."""
    status, output = diffpose_here(*arguments)
    assert status == 0, output
    return output


class InProcessEngine(Engine):
    """A papermill engine without a kernel."""

    @classmethod
    def execute_managed_notebook(cls, nb_man, kernel_name, **options):
        names = {"__name__": "__main__"}
        for number, cell in enumerate(nb_man.nb.cells):
            if cell.cell_type == "code":
                exec(compile(cell.source, f"<cell {number}>", "exec"), names)
        plt.close("all")


class InProcessExecutor:
    """Stands in for submitit's `LocalExecutor`, and runs each job as it is submitted."""

    def __init__(self, folder):
        pass

    def update_parameters(self, **parameters):
        pass

    def submit(self, function, *arguments):
        job = Future()
        job.set_result(function(*arguments))
        return job


def run_papermill(notebook, *arguments):
    """Run a papermill command with its cells, and any jobs that they submit, in this process."""
    papermill_engines.register("in-process", InProcessEngine)
    paths = [ROOT / notebook, home() / "executed.ipynb"]
    line = [*map(str, [*paths, *arguments]), "--engine", "in-process", "--no-progress-bar", "--log-level", "ERROR"]
    with patch.dict(os.environ), patch("submitit.LocalExecutor", InProcessExecutor):
        papermill.cli.papermill(line, standalone_mode=False)


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found
