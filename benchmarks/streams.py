"""A dilated causal network on a stream: the delay, the time for each chunk, and the memory of a long stream."""

import itertools
import time
from functools import partial

import numpy as np
import torch
from torch import nn

import fe_slicing as fs
from benchmarks.measure import extra_megabytes, header, row, seconds

CHANNELS, DILATIONS = 64, [2**n for n in range(10)] * 2
REACH = 2 * sum(DILATIONS)


class Block(nn.Module):
    """A gated residual block, as in WaveNet."""

    def __init__(self, dilation):
        super().__init__()
        self.pad, self.conv = nn.ZeroPad1d((2 * dilation, 0)), nn.Conv1d(CHANNELS, 2 * CHANNELS, 3, dilation=dilation)
        self.mix = nn.Conv1d(CHANNELS, CHANNELS, 1)

    def forward(self, x):
        value, gate = self.conv(self.pad(x)).chunk(2, 1)
        return x + self.mix(value.tanh() * gate.sigmoid())


def ways(model, size):
    return {
        "halos on both sides": fs.sliced(model, fs.HaloSlicer((-1, -1, size), REACH)),
        "halo before": fs.sliced(model, fs.HaloSlicer((-1, -1, size), (0, 0, (REACH, 0)))),
        "layerwise": fs.layerwise(model),
    }


class Running:
    """A stream that has got past its start. `delays` has the cells that were still owed after each chunk."""

    def __init__(self, function, x, size):
        self.delays, self.parts, self._given = [], [], 0
        self._stream = function.stream(self._chunks(x, size))
        start = time.perf_counter()
        self.take(1)
        self.first_seconds = time.perf_counter() - start
        while self._given < 2 * REACH:
            self.take(1)
        self.delays.clear()

    def _chunks(self, x, size):
        for number, chunk in enumerate(x.split(size, -1)):
            self.delays.append(number * size - self._given)
            yield chunk

    def take(self, count):
        for part in itertools.islice(self._stream, count):
            self._given += part.shape[-1]
            self.parts.append(part)


def compare(model, size, count=20):
    x = torch.randn(1, 1, 4 * REACH + 8 * count * size)
    whole, streams = model(x), {name: Running(function, x, size) for name, function in ways(model, size).items()}
    times = seconds({name: partial(own.take, count) for name, own in streams.items()})
    for name, own in streams.items():
        result = torch.cat(own.parts, -1)
        error = float((result - whole[..., : result.shape[-1]]).abs().max())
        speed = times.ratio("halo before", name)
        row(size, name, max(own.delays), 1000 * times[name] / count, speed, own.first_seconds, error)


def memory():
    model = nn.Sequential(nn.ZeroPad1d((256, 0)), nn.Conv1d(1, 8, 3, dilation=128), nn.Conv1d(8, 1, 1)).eval()
    functions = {
        "windows": fs.sliced(model, fs.SlidingSlicer((-1, -1, 32_000), overlap=0.25)),
        "halo before": fs.sliced(model, fs.HaloSlicer((-1, -1, 16_000), (0, 0, (256, 0)))),
        "layerwise": fs.layerwise(model),
    }

    def drain(function, count):
        return sum(part.shape[-1] for part in function.stream(itertools.repeat(chunk, count)))

    chunk = np.ones((1, 1, 16_000), "float32")
    print("\nExtra memory in MB, for chunks of 16,000 cells. 10,000 of them hold 640 MB.\n")
    header("way", "1,000 chunks", "10,000 chunks")
    for name, function in functions.items():
        drain(function, 10)
        row(name, *(extra_megabytes(partial(drain, function, count)) for count in (1000, 10_000)))


if __name__ == "__main__":
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv1d(1, CHANNELS, 1), *map(Block, DILATIONS), nn.Conv1d(CHANNELS, 1, 1)).eval()
    print(f"{len(DILATIONS)} gated blocks of {CHANNELS} channels, which reach {REACH} cells back.\n")
    header(
        "chunk", "way", "delay in cells", "ms for a chunk", "speed-up over halo before", "s to start", "largest error"
    )
    with torch.no_grad():
        for chunk_size in (64, 256, 1024):
            compare(network, chunk_size)
        memory()
