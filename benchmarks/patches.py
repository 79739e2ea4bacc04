"""What a whole picture's statistics do to a network that was trained on patches: layerwise beside blended windows.

The pictures are synthetic. Faint blobs lie in noisy tissue, which fills the picture or is a disc in empty space, as a
body is in a CT scan. A third of the patches are drawn around a blob and the rest anywhere, as in nnU-Net.
"""

import statistics

import numpy as np
import torch
from monai.networks.nets import DynUNet
from scipy import ndimage

import fe_slicing as fs
from benchmarks.measure import header, row

SIDE, PATCH, STEPS, SEEDS = 512, 64, 300, 3


def scene(rng, tissue_share):
    def smooth(width):
        field = ndimage.gaussian_filter(rng.normal(size=(SIDE, SIDE)), width)
        return field / field.std()

    rows, columns = np.ogrid[:SIDE, :SIDE]
    is_tissue = np.pi * ((rows - SIDE / 2) ** 2 + (columns - SIDE / 2) ** 2) < tissue_share * SIDE**2
    is_tissue |= tissue_share == 1
    blobs = (smooth(5) > 1.5) & is_tissue
    picture = np.where(is_tissue, 0.5 * blobs + 0.15 * smooth(12) + 0.4 * rng.normal(size=blobs.shape), -3)
    return torch.tensor(picture).float()[None, None], torch.tensor(blobs).long()[None]


def trained(norm, scenes, rng):
    model = DynUNet(2, 1, 2, [3] * 3, [1, 2, 2], [2, 2], filters=[8, 16, 32], norm_name=(norm, {"affine": True}))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    centres = [np.argwhere(truth[0].numpy()) for _, truth in scenes]

    def patch(number):
        cell = rng.choice(centres[number]) if rng.random() < 1 / 3 else rng.integers(SIDE, size=2)
        top, left = (cell - rng.integers(PATCH, size=2)).clip(0, SIDE - PATCH)
        return [array[..., top : top + PATCH, left : left + PATCH] for array in scenes[number]]

    for _ in range(STEPS):
        x, truth = map(torch.cat, zip(*map(patch, rng.integers(len(scenes), size=8)), strict=True))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), truth).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def dice(segment, scenes):
    found = torch.cat([segment(x).argmax(1) for x, _ in scenes])
    truth = torch.cat([own for _, own in scenes])
    return float(2 * (found * truth).sum() / (found.sum() + truth.sum()))


def compare(norm, tissue_share):
    scores = []
    for seed in range(SEEDS):
        torch.manual_seed(seed)
        rng = np.random.default_rng(seed)
        scenes = [scene(rng, tissue_share) for _ in range(12)]
        model = trained(norm, scenes[:8], rng)
        windows = fs.SlidingSlicer((-1, -1, PATCH, PATCH), overlap=0.5, unslice_mode="gaussian")
        ways = fs.layerwise(model, memory="20MB"), fs.sliced(model, windows)
        scores.append([dice(way, scenes[8:]) for way in ways])
    cells = (f"{statistics.mean(own):.3f} ({min(own):.3f}-{max(own):.3f})" for own in zip(*scores, strict=True))
    row(norm, f"{tissue_share:.0%}", *cells)


if __name__ == "__main__":
    header("norm", "tissue", "Dice, layerwise", "Dice, blended")
    for norm in ("batch", "instance"):
        for tissue_share in (1, 0.25):
            compare(norm, tissue_share)
