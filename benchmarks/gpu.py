"""Everyday jobs on a CUDA device, each beside the model alone and a peer: time, peak memory and agreement.

The jobs run in a child process, which is killed if a row outlasts its share of the time. This one imports no framework.
"""

import argparse
import importlib
import multiprocessing
import os
import sys
import tempfile
import time
import traceback

from benchmarks.measure import header, row

# Each row's share of the time that is left when it starts. The last two jobs count on what the others leave over.
SHARES = {
    "segresnet-105": {"host": 55, "device": 40},
    "labels-14": {"host": 10, "device": 10},
    "labels-105": {"host": 14, "device": 12},
    "scores-14": {"host": 14, "device": 8},
    "scores-105": {"host": 18, "device": 8},
    "slide": {"host": 18, "device": 16},
    "slide-masked": {"host": 12, "device": 12},
    "planes": {"host": 10, "device": 8},
    "layerwise": {"host": 25, "device": 20},
    "flips": {"host": 10, "device": 10},
    "small-windows": {"host": 10, "device": 10},
    "store": {"Zarr": 20},
    "training": {"host": 10, "device": 8},
    "jax": {"host": 25, "device": 25},
    "segresnet-14": {"host": 15, "device": 15},
    "segresnet-105-uneven": {"host": 15, "device": 15},
}
COLUMNS = (
    "job",
    "input",
    "model alone, s",
    "peer",
    "peer, s",
    "ours, s",
    "ours / peer",
    "ours / model",
    "peer, GiB",
    "ours, GiB",
    "agreement",
    "rounds",
    "size",
)
LEGEND = """
The result ends where the input began, except that "MONAI, all on the device" moves nothing.
Times are medians. With 0 rounds there was time only for first calls, which include warming up.
Memory is how far the device's peak rose in a call, with the result and without the input.
JAX's peak cannot be reset, so its jobs show a bound, which includes compiling and earlier calls.
The bar is ours / peer at most 1, and the aim is ours / model at most 1.1.
For segresnet-105 from the host, the bar is also a quarter of the peer's memory, and the aim is 1.05."""


def serve(connection, module, options):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Or JAX takes three quarters of the device.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # MONAI imports TensorFlow.
    jobs = importlib.import_module(module)
    connection.send(jobs.start(options))
    while True:
        task = connection.recv()
        try:
            cells, passed = jobs.run(options, *task)
        except Exception as error:
            traceback.print_exc()
            cells, passed = failure(f"{type(error).__name__}: {error}"), False
        # Starting again costs many seconds, so a process that still works is kept.
        try:
            jobs.clear(options)
        except Exception:
            traceback.print_exc()
            connection.send((cells, False, False))
            return
        connection.send((cells, passed, True))


def failure(reason):
    return ["FAILED: " + reason.splitlines()[0].replace("|", "/")[:200], *["-"] * (len(COLUMNS) - 3)]


class Lost(Exception):
    """The child gave no answer."""


class Worker:
    """A child that runs the jobs of `module`, through its `start`, `run` and `clear`."""

    def __init__(self, module, options):
        self._arguments, self._process = (module, options), None

    def start(self, end):
        """Start the child unless it runs, and return what it says of the device."""
        if self._process is None:
            if time.monotonic() >= end:
                raise Lost("no time was left")
            context = multiprocessing.get_context("spawn")  # CUDA and the frameworks' threads do not survive a fork.
            self._connection, theirs = context.Pipe()
            self._process = context.Process(target=serve, args=(theirs, *self._arguments), daemon=True)
            self._process.start()
            theirs.close()
            self._device = self._answer(max(0, end - time.monotonic()))
        return self._device

    def run(self, name, place, seconds):
        cells, passed, is_sound = self._answer(seconds, (name, place, seconds))
        if not is_sound:
            self.stop()
        return cells, passed

    def _answer(self, seconds, task=None):
        try:
            if task:
                self._connection.send(task)
            if self._connection.poll(seconds):
                return self._connection.recv()
            reason = f"killed after {seconds:.1f} s"
        except (EOFError, OSError):
            self._process.join(1)
            reason = f"the process ended with status {self._process.exitcode}"
        self.stop()
        raise Lost(reason)

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.join(2)  # One that is stuck in the driver may never end.
            self._connection.close()
            self._process = None


def run_all(module, shares, options):
    """Print the table, and return the rows that failed."""
    end, failed = time.monotonic() + options.seconds, []
    rows = [(name, place, share) for name, places in shares.items() for place, share in places.items()]
    worker = Worker(module, options)
    try:
        print(worker.start(end), "\n")
        header(*COLUMNS)
        for number, (name, place, share) in enumerate(rows):
            try:
                worker.start(end)
                seconds = (end - time.monotonic()) * share / sum(later for *_, later in rows[number:])
                cells, passed = worker.run(name, place, max(0, seconds))
            except Lost as lost:
                cells, passed = failure(str(lost)), False
            row(name, place, *cells)
            if not passed:
                failed.append(f"{name} ({place})")
    finally:
        worker.stop()
    return failed


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(SHARES)}; by default all")
    parser.add_argument("--toy", action="store_true", help="use tiny sizes, which only show that the jobs run")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--seconds", type=float, default=465, help="for everything, with start-up (%(default)s)")
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(SHARES):
        parser.error(f"Unknown job {sorted(unknown)}. Choose from {list(SHARES)}.")
    shares = {name: SHARES[name] for name in options.jobs or SHARES}
    with tempfile.TemporaryDirectory() as options.folder:  # A child that is killed could not remove its own.
        try:
            failed = run_all("benchmarks.gpu_jobs", shares, options)
        except Lost as lost:
            sys.exit(f"No job could start: {lost}.")
    print(LEGEND, flush=True)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
