"""Runs rdma-core's tests as they are, each in a process of its own.

Usage: runner.py SUITE_FOLDER FILTER

For each test whose name holds FILTER, prints a line of JSON: its name, its result and what it said.
"""

import contextlib
import json
import multiprocessing
import os
import signal
import sys
import unittest
from collections.abc import Iterator
from multiprocessing.connection import Connection

# Only a hang should ever reach this.
DEADLINE_SECONDS = 60


def cases(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for member in suite:
        if isinstance(member, unittest.TestSuite):
            yield from cases(member)
        else:
            yield member


def run_here(case: unittest.TestCase, parent: Connection) -> None:
    os.setpgid(0, 0)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    result = unittest.TestResult()
    unittest.TestSuite([case]).run(result)
    if not result.wasSuccessful():
        parent.send(("fail", "".join(trace for _, trace in result.errors + result.failures)))
    elif result.skipped:
        parent.send(("skip", result.skipped[0][1]))
    else:
        parent.send(("pass", ""))


def run_apart(case: unittest.TestCase) -> tuple[str, str]:
    forking = multiprocessing.get_context("fork")
    reader, writer = forking.Pipe(duplex=False)
    child = forking.Process(target=run_here, args=(case, writer))
    child.start()
    writer.close()
    try:
        return reader.recv() if reader.poll(DEADLINE_SECONDS) else ("fail", "it hung")
    except EOFError:
        return "fail", "its process died"
    finally:
        # The child is reaped last, so the group is still its own.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.join()


def main() -> None:
    _, folder, wanted = sys.argv
    sys.path[:0] = [folder, os.path.dirname(folder)]
    sys.argv[1:] = ["--dev", "mlx5_0"]
    import tests

    tests.parser.parse_args()
    for case in cases(unittest.defaultTestLoader.loadTestsFromModule(tests)):
        name = case.id().removeprefix("tests.")
        if wanted in name:
            print(json.dumps([name, *run_apart(case)]), flush=True)


if __name__ == "__main__":
    main()
