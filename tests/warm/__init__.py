"""A Python that starts with torch imported, since importing it is most of what a rank costs.

It is a command that stands in for `python`, and has a server fork the process that does the work.
Forks share a hash seed, so one job of layers and one of a model still start cold.
"""

import atexit
import functools
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from tests.processes import environment, output_of

_HERE = Path(__file__).parent


@functools.cache
def warm_python():
    """The command. Its server ends with this process."""
    if sys.platform != "linux":
        return sys.executable
    folder = Path(tempfile.mkdtemp(prefix="warm-"))
    atexit.register(shutil.rmtree, folder)
    command, address = folder / "python", str(folder / "socket")
    client = shlex.join([sys.executable, "-IS", str(_HERE / "client.py"), address])
    command.write_text(f'#!/bin/sh\nexec {client} "$@"\n')
    command.chmod(0o700)
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        descriptor = listener.fileno()
        server = subprocess.Popen(
            [sys.executable, "-P", _HERE / "server.py", str(descriptor)],
            # A pool of threads does not survive a fork.
            env=environment(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES=""),
            stdin=subprocess.PIPE,
            pass_fds=[descriptor],
        )
    atexit.register(server.communicate)
    return str(command)


def warm(*arguments, **variables):
    """The standard output of a run on the CPU that must succeed."""
    return output_of(warm_python(), *arguments, CUDA_VISIBLE_DEVICES="", **variables)


def starting_warm():
    """A context in which the ranks that Sonic launches start warm, unless they may want a GPU."""
    import torch

    command = sys.executable if torch.cuda.is_available() else warm_python()
    return mock.patch.object(sys, "executable", command)
