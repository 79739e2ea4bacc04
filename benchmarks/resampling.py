"""Scores of many classes, resampled to a scan's own grid and turned into labels: `resampled` beside nnU-Net.

Each way runs once, and gives its time and its memory in that run. nnU-Net would need 33 GB for 100 classes, so the
comparison is made with 50.
"""

import time

import numpy as np
import torch
from nnunetv2.preprocessing.resampling.default_resampling import resample_data_or_seg_to_shape
from nnunetv2.utilities.label_handling.label_handling import LabelManager

import fe_slicing as fs
from benchmarks.measure import extra_megabytes, header, row

SCAN, SPACING, PLANNED = (300, 512, 512), (1.5, 0.75, 0.75), (1.5, 1.5, 1.5)


def logits(classes):
    """Smooth scores on the network's grid, in float16 as nnU-Net's prediction gives them."""
    shape = [round(n * own / planned) for n, own, planned in zip(SCAN, SPACING, PLANNED, strict=True)]
    scores, generator = torch.empty(classes, *shape, dtype=torch.float16), torch.Generator().manual_seed(0)
    for own in scores:
        coarse = 5 * torch.randn(1, 1, 12, 12, 12, generator=generator)
        own[...] = torch.nn.functional.interpolate(coarse, shape, mode="trilinear")[0, 0]
    return scores


def theirs(scores):
    manager = LabelManager({"background": 0, **{str(n): n for n in range(1, len(scores))}}, None)
    resampled = resample_data_or_seg_to_shape(scores, SCAN, PLANNED, SPACING, order=1, force_separate_z=None)
    return manager.convert_logits_to_segmentation(resampled)


def ours(scores):
    return fs.resampled(scores.numpy(), (-1, *SCAN), finish=lambda s: s.argmax(0, keepdims=True).astype("uint8"))[0]


def measured(way, scores):
    found, start = [], time.perf_counter()
    megabytes = extra_megabytes(lambda: found.append(way(scores)))
    return found[0], time.perf_counter() - start, round(megabytes)


if __name__ == "__main__":
    scores = logits(100)
    header(f"{tuple(scores.shape[1:])} to {SCAN}", "classes", "s", "MB", "labels that agree")
    row("resampled", 100, *measured(ours, scores)[1:], "")
    scores = scores[:50].clone()
    (labels, *figures), (expected, *their_figures) = measured(ours, scores), measured(theirs, scores)
    row("resampled", 50, *figures, f"{np.mean(labels == expected):.4%}")
    row("nnU-Net", 50, *their_figures, "")
