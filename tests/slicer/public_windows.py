"""Two sliding-window plugins that use nothing but public names."""

import itertools

import numpy as np

import fe_slicing as fs


class Listed(fs.Plan):
    def __init__(self, boxes):
        self.boxes = [tuple(slice(*span) for span in box) for box in boxes]

    def __len__(self):
        return len(self.boxes)

    def window(self, index):
        return self.boxes[index]


def spread(shape, window):
    """Evenly spread windows that overlap by about half, which is no grid that SlidingSlicer makes."""
    spans = []
    for length, size in zip(shape, window, strict=True):
        size = length if size == -1 else size
        starts = np.linspace(0, length - size, -(-2 * (length - size) // size) + 1).round().astype(int).tolist()
        spans.append([(start, start + size) for start in starts])
    return list(itertools.product(*spans))


class Spread(fs.SlidingSlicer):
    """Has its own windows, and inherits all else."""

    def __init__(self, window, **options):
        super().__init__(window, **options)
        self.window = window

    def _plan(self, context):
        return Listed(spread(context.shape, self.window))


class Blend(fs.Merger):
    borrows = fills_block = True

    def __init__(self, context, finish, log):
        self.context, self.finish, self.log, self.total = context, finish, log, None

    def all_skipped(self, index, sample):
        self.total, self.weights = np.zeros((2, *(part.stop - part.start for part in self.context.block)))

    def add_group(self, indices, values, rows):
        self.log.append(len(indices))
        super().add_group(indices, fs.to_number(values), rows)

    def add(self, index, value):
        if self.total is None:
            self.all_skipped(index, value)
        piece, source, target = self.context.plan.piece(index), [], []
        for window, origin, block in zip(piece.window, piece.origin, self.context.block, strict=True):
            start, stop = max(window.start, block.start), min(window.stop, block.stop)
            source.append(slice(start - origin, stop - origin))
            target.append(slice(start - block.start, stop - block.start))
        self.total[tuple(target)] += fs.to_number(value)[tuple(source)]
        self.weights[tuple(target)] += 1

    def result(self):
        mean = self.finish(self.total / np.maximum(self.weights, 1))
        return np.where(self.weights > 0, mean, self.context.fill).astype("float32")


class FromScratch(fs.Slicer):
    """Has its own plan and its own merger."""

    def __init__(self, window, finish=np.positive, **keys):
        super().__init__(**keys)
        self.window, self.finish, self.groups = window, finish, []

    def _plan(self, context):
        return Listed(spread(context.shape, self.window))

    def _merger(self, context):
        return Blend(context, self.finish, self.groups)
