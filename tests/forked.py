"""Running cli.py in a child of a fork server that has already imported torch and Lightning.

That saves each command about 8 s. mien itself is imported anew, under the child's environment.
"""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from multiprocessing import forkserver
from types import SimpleNamespace

_PRELOADED_MODULES = ["pytorch_lightning.cli", "sklearn.cluster", "matplotlib.figure"]
_LAUNCHER_MODULE = "pytorch_lightning.strategies.launchers.subprocess_script"


def start_fork_server():
    multiprocessing.set_forkserver_preload(_PRELOADED_MODULES)
    forkserver.ensure_running()


def _run_script(arguments, environment, directory, pipes):
    for descriptor, pipe in enumerate(pipes, 1):
        os.dup2(pipe.fileno(), descriptor)
        pipe.close()
    sys.stdout, sys.stderr = (open(fd, "w", 1, closefd=False) for fd in (1, 2))  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.chdir(directory)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.modules["torch"].set_num_threads(1)
    sys.modules[_LAUNCHER_MODULE].subprocess = SimpleNamespace(Popen=_SpareProcess().start)
    _run_main(arguments, environment)


def _run_main(arguments, environment):
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name="__main__")


class _Process:
    """The part of subprocess.Popen that Lightning and the tests use."""

    @property
    def pid(self):
        return self.process.pid

    @property
    def returncode(self):
        return self.process.exitcode

    def poll(self):
        return self.returncode

    def kill(self):
        self.process.kill()

    def send_signal(self, number):
        os.kill(self.pid, number)


class _SpareProcess(_Process):
    """Forked before the command runs, to become rank 1. `.ci/install` tests Lightning's Popen."""

    def __init__(self):
        context = multiprocessing.get_context("fork")
        receiver, self.sender = context.Pipe(duplex=False)
        self.process = context.Process(target=self._wait_for_command, args=(receiver,))
        self.process.start()
        # Like a Popen, it is not waited for at exit.
        multiprocessing.process._children.discard(self.process)

    def _wait_for_command(self, receiver):
        self.sender.close()
        try:
            command = receiver.recv()
        except EOFError:
            return
        _run_main(*command)

    def start(self, command, env, cwd):
        self.sender.send((command[1:], env))
        self.sender.close()
        return self


def _read_pipe(pipe):
    with pipe, open(pipe.fileno(), errors="replace", closefd=False) as file:
        return file.read()


class ForkedCommand(_Process):
    def __init__(self, arguments, environment, directory):
        start_fork_server()
        context = multiprocessing.get_context("forkserver")
        readers, writers = zip(*(context.Pipe(duplex=False) for _ in range(2)), strict=True)
        self.arguments = arguments
        self.process = context.Process(
            target=_run_script, args=(arguments, environment, directory or os.curdir, writers)
        )
        self.process.start()
        for writer in writers:
            writer.close()
        pool = ThreadPoolExecutor()
        self.outputs = [pool.submit(_read_pipe, reader) for reader in readers]
        pool.shutdown(wait=False)

    def communicate(self, timeout):
        """As with Popen, the pipes close only when every descendant has exited."""
        if wait(self.outputs, timeout).not_done:
            raise subprocess.TimeoutExpired(self.arguments, timeout)
        self.process.join(timeout)
        return tuple(output.result() for output in self.outputs)
