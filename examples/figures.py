"""Draw the figures in the README and the manual: `python -m examples.figures`. One downloads a model."""

import matplotlib.pyplot as plt
import numpy as np
import torch
from scipy import ndimage
from skimage import data, feature

import fe_slicing as fs
from benchmarks.decoding import decoders


def plan():
    photograph = data.retina()
    windows = fs.SlidingSlicer((448, 448, -1), overlap=0.25, pad_mode="mirror")
    fs.plot_plan(fs.sliced(abs, windows).plan(photograph), photograph).savefig("docs/plan.png", dpi=80)


def coins(tile=64):
    photograph = data.coins()
    mask = ndimage.binary_opening(ndimage.binary_fill_holes(feature.canny(photograph, 3, 10, 80)), iterations=3)
    count = 0

    def label(piece):
        return ndimage.label(piece)[0]

    def label_anew(piece):
        nonlocal count
        ids = label(piece)
        count += ids.max()
        return np.where(ids, ids + count - ids.max(), 0)

    apart = fs.sliced(label_anew, fs.SlidingSlicer((tile, tile), pad_mode="partial", unslice_mode="crop"))(mask)
    joined = fs.sliced(label, [fs.HaloSlicer((tile, tile), 1), fs.InstanceUnslicer(threshold=0)])(mask)
    colours = np.vstack([[0, 0, 0], np.random.default_rng(0).uniform(0.25, 1, (count, 3))])
    shown = {
        f"Tiles of {tile} x {tile}": photograph,
        f"Each tile alone: {apart.max()} objects": colours[apart],
        f"With InstanceUnslicer: {joined.max()} objects": colours[joined],
    }
    figure, panels = plt.subplots(1, 3, figsize=(12, 3.45), layout="constrained")
    for panel, (title, picture) in zip(panels, shown.items(), strict=True):
        panel.imshow(picture, cmap="gray")
        for draw, length in zip((panel.axhline, panel.axvline), mask.shape, strict=True):
            for edge in range(tile, length, tile):
                draw(edge - 0.5, color="white", linewidth=0.6, alpha=0.6)
        panel.set(title=title, xticks=[], yticks=[])
    figure.savefig("docs/coins.png", dpi=80)


def seams():
    with torch.no_grad():
        latent, ways = decoders()
        whole, blended, ours = (127.5 * (way(latent)[0].permute(1, 2, 0).numpy() + 1) for way in ways.values())
    figure, panels = plt.subplots(1, 3, figsize=(12, 4.05), layout="constrained")
    panels[0].imshow(whole.clip(0, 255).astype("uint8"))
    panels[0].set_title("One whole call")
    for panel, name, picture in zip(panels[1:], ("Blended tiles", "layerwise"), (blended, ours), strict=True):
        error = abs(picture - whole).max(2)
        shown = panel.imshow(error, cmap="magma", vmin=0, vmax=20)
        panel.set_title(f"{name}: up to {error.max():.{0 if error.max() > 1 else 4}f} grey levels off")
    figure.colorbar(shown, ax=panels, extend="max", pad=0.01, label="error in grey levels")
    for panel in panels:
        panel.set(xticks=[], yticks=[])
    figure.savefig("docs/seams.jpg", dpi=80, pil_kwargs={"quality": 88})


if __name__ == "__main__":
    seams()
    plan()
    coins()
