"""Runs a function in a copy of this process, which is far quicker than starting Python and torch again."""

import ctypes
import multiprocessing
import resource
import threading
import traceback

import psutil

from support.common import eventually


class Forked:
    def __init__(self, function, *arguments):
        context = multiprocessing.get_context("fork")
        self._answers, sender = context.Pipe(duplex=False)

        def run():
            try:
                sender.send((function(*arguments), None))
            except BaseException:
                sender.send((None, traceback.format_exc()))

        self._process = context.Process(target=run)
        self._process.start()
        sender.close()

    def result(self):
        """What the function returned, or the exit code of a process that died in it."""
        try:
            assert self._answers.poll(120), "the process hangs"
            value, failure = self._answers.recv()
        except EOFError:
            self._process.join()
            return self._process.exitcode
        finally:
            self._process.join(10)
            self._process.kill()
        assert failure is None, failure
        return value


def _free_the_parents_stacks():
    """glibc keeps the stacks of a parent's threads until a thread ends, which would then add them to the allowance."""
    thread = threading.Thread()
    thread.start()
    thread.join()
    assert eventually(lambda: all(each.id != thread.native_id for each in psutil.Process().threads()))


def _use_up_the_free_heap():
    """Earlier tests leave freed memory in malloc's arenas, which the function could take beyond its allowance."""
    malloc = ctypes.CDLL(None).malloc
    malloc.restype = ctypes.c_void_p
    # Each failure moves on to another arena.
    for _ in range(256):
        while malloc(2**18):
            pass


def with_spare_memory(megabytes, function):
    """The function's result, in a process whose address space may grow by this much."""

    def capped():
        _free_the_parents_stacks()
        size = psutil.Process().memory_info().vms
        limit = size + megabytes * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (size, limit))
        _use_up_the_free_heap()
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        return function()

    return Forked(capped).result()
