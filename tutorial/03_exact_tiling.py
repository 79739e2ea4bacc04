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
    nn.Conv2d(1, 8, 5, padding=2),
    nn.ReLU(),
    nn.AvgPool2d(2),
    nn.Conv2d(8, 8, 5, padding=2),
    nn.ReLU(),
    nn.Upsample(scale_factor=2),
    nn.Conv2d(8, 1, 3, padding=1),
)
with torch.no_grad():
    whole = model(image)

# %% [markdown]
# ## Blending against a halo
#
# `for_model` finds `halo`, which is how far the network reaches, and `align`, its total stride, so that pooling pairs
# the same pixels in a tile as in the whole. A core of 112 with a halo of 8 makes pieces of 128, like the windows.

# %%
tiles = fs.HaloSlicer.for_model(model, image, (-1, -1, 112, 112))
print(f"Measured: halo {tiles.halo}, align {tiles.align}")

slicers = {
    "No overlap": fs.SlidingSlicer((-1, -1, 128, 128)),
    "Average": fs.SlidingSlicer((-1, -1, 128, 128), overlap=0.5),
    "Gaussian": fs.SlidingSlicer((-1, -1, 128, 128), overlap=0.5, unslice_mode="gaussian"),
    "Halo": tiles,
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
# ## Only where there is something to find
#
# A mask may have any resolution. This one marks the dark parts of a thumbnail, and tiles that it does not touch are
# never read. Tiles at the border move inward instead of being padded, so the network's own padding acts where it would
# on the whole image, and only there.

# %%
dark = nn.functional.avg_pool2d(image, 32)[0, 0] < 0.2
masked = fs.sliced(model, fs.MaskedSlicer(tiles, dark))
plan = masked.plan(image)
inside = dark.repeat_interleave(32, 0).repeat_interleave(32, 1)
print(f"Masked: {len(plan.kept)} pieces, largest error {(masked(image) - whole)[0, 0][inside].abs().max():.1e}")
fs.plot_plan(plan, image).savefig("out/03_plan.png")

# %% [markdown]
# ## A model that cannot be tiled exactly
#
# If some layer looks at the whole input, as attention and instance norm do, no halo is enough.

# %%
try:
    fs.HaloSlicer.for_model(nn.Sequential(model, nn.InstanceNorm2d(1)), image, (-1, -1, 112, 112))
except fs.SlicingError as error:
    print(error)

# %% [markdown]
# For a torch or Keras network, `layerwise` needs no halo. It moves bands of rows through the layers, and gathers the
# norm's statistics over the whole picture.

# %%
normed = nn.Sequential(model, nn.InstanceNorm2d(1))
with torch.no_grad():
    difference = float((fs.layerwise(normed, memory="5MB")(image) - normed(image)).abs().max())
print(f"layer by layer, the largest difference is {difference:.1e}")
