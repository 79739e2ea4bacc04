# %% [markdown]
# # Exact tiling
#
# Near the border of a tile, a convolutional network sees padding where the image really goes on. Blending
# overlapping tiles hides the seams, but some error stays. `HaloSlicer` gives each tile a margin of real neighbours
# and keeps only the core, so the result is that of the whole image, up to rounding.
#
# The photograph is by Lav Varshney (CC0), and ships with scikit-image. The network's weights are random: where
# seams appear depends on its shape, not on what it has learnt.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.colors import LogNorm
from skimage import data
from torch import nn

import fe_slicing as fs

torch.manual_seed(0)
image = torch.tensor(data.camera()[None, None] / 255, dtype=torch.float32)
model = nn.Sequential(
    nn.Conv2d(1, 8, 5, padding=2),  # Reaches 2 pixels to each side.
    nn.ReLU(),
    nn.AvgPool2d(2),  # 1 more, and from here on a cell is 2 pixels wide.
    nn.Conv2d(8, 8, 5, padding=2),  # 4 more.
    nn.ReLU(),
    nn.Upsample(scale_factor=2),
    nn.Conv2d(8, 1, 3, padding=1),  # 1 more: 8 in all.
)
with torch.no_grad():
    whole = model(image)

# %% [markdown]
# ## Blending against a halo
#
# `halo` is how far the network reaches, and `align` is its total stride, so that pooling pairs the same pixels in a
# tile as in the whole. A core of 112 with a halo of 8 makes pieces of 128, the size of the windows.

# %%
slicers = {
    "No overlap": fs.SlidingSlicer((-1, -1, 128, 128)),
    "Average": fs.SlidingSlicer((-1, -1, 128, 128), overlap=0.5),
    "Gaussian": fs.SlidingSlicer((-1, -1, 128, 128), overlap=0.5, unslice_mode="gaussian"),
    "Halo": fs.HaloSlicer((-1, -1, 112, 112), halo=8, align=2),
}
figure, panels = plt.subplots(1, 4, figsize=(14, 3.8), layout="constrained")
for panel, (name, slicer) in zip(panels, slicers.items(), strict=True):
    tiled = fs.sliced(model, slicer)
    error = (tiled(image) - whole).abs()[0, 0].numpy()
    count = len(tiled.plan(image))
    print(f"{name}: {count} pieces, largest error {error.max():.1e}")
    shown = panel.imshow(np.maximum(error, 1e-7), norm=LogNorm(1e-7, 1e-1), cmap="magma")
    panel.set(title=f"{name}, {count} pieces", xticks=[], yticks=[])
figure.colorbar(shown, ax=panels, label="difference from the whole image")

Path("out").mkdir(exist_ok=True)
figure.savefig("out/03_errors.png")

# %% [markdown]
# Tiles at the border move inward instead of being padded, so the network's own padding acts where it would on the
# whole image, and only there.

# %%
fs.plot_plan(fs.sliced(model, slicers["Halo"]).plan(image), image).savefig("out/03_plan.png")

# %% [markdown]
# ## If you do not know how far your model reaches
#
# `verify` runs a sample both whole and sliced, and returns the largest difference. Raise the halo until only
# rounding is left. If that never happens, some layer looks at the whole input (attention, global pooling, instance
# norm), and blending is the better choice.

# %%
sample = image[..., :200, :200]
for halo in (2, 4, 6, 8, 10):
    tiled = fs.sliced(model, fs.HaloSlicer((-1, -1, 64, 64), halo=halo, align=2))
    print(f"halo={halo}: {tiled.verify(sample):.1e}")
