"""Runs commands in forks of one process that has imported torch, so that a kill costs little.

Each line of input is a JSON request, and each line of output its result.
"""

import itertools
import json
import multiprocessing
import os
import resource
import signal
import sys
import time
import traceback

import onnxscript  # noqa: F401
import torch._dynamo
import torch.onnx._internal.exporter._core  # noqa: F401

from dgdeploy import cli
from dgdeploy.training import loop
from dgdeploy.workflows import _train  # noqa: F401

loop._MIN_SAVE_INTERVAL_SECONDS = 0  # as in a run with long epochs
# With any other method, a library's lock is removed by an exit handler, which `os._exit` skips.
multiprocessing.set_start_method("fork")


def run_command(directory, arguments, seconds=None, rename=None, file_size=None):
    os.chdir(directory)
    log = os.open("log.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    if seconds:  # unhandled, this signal ends the process immediately, as SIGKILL does
        signal.setitimer(signal.ITIMER_REAL, seconds)
    if rename:
        renames = itertools.count(1)
        replace = os.replace

        def replace_or_kill(*paths):
            if next(renames) == rename:
                os.kill(os.getpid(), signal.SIGKILL)
            replace(*paths)

        os.replace = replace_or_kill
    if file_size:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_size, file_size))
    try:
        cli.main(arguments)
    except SystemExit as exit:
        return int(exit.code or 0)
    except BaseException:
        traceback.print_exc()
    return 99


for line in sys.stdin:
    start_time = time.monotonic()
    child_pids = []
    for request in json.loads(line):
        pid = os.fork()
        if pid == 0:
            code = run_command(**request)
            sys.stdout.flush()
            os._exit(code)
        child_pids.append(pid)
    codes = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in child_pids]
    print(json.dumps([codes, time.monotonic() - start_time]), flush=True)
