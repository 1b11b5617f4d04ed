"""Runs a function in a copy of this process, which is far quicker than starting Python and torch again."""

import multiprocessing
import resource
import traceback

import psutil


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


def with_spare_memory(megabytes, function):
    """The function's result, in a process whose address space may grow by this much."""

    def capped():
        limit = psutil.Process().memory_info().vms + megabytes * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        return function()

    return Forked(capped).result()
