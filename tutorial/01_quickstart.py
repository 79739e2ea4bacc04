# %% [markdown]
# # Quickstart
#
# `fs.sliced(model, slicer)` gives back a function that you call as you would the model. It cuts the input into
# pieces, runs the model on each, and merges the results. A model is any callable.
#
# The one here finds edges and, like many networks, takes inputs of one size only. The photograph is by
# Rachel Michetti (CC0), and ships with scikit-image.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from skimage import data, filters

import fe_slicing as fs

photo = data.coffee().astype("float32") / 255  # (400, 600, 3)


def model(tile):
    if tile.shape != (128, 128, 3):
        raise ValueError(f"this model takes (128, 128, 3), not {tile.shape}")
    return filters.sobel(tile.mean(axis=-1))[..., None]


# %% [markdown]
# ## Cut, run, merge
#
# The window has one entry for each axis of the input, and `-1` leaves an axis whole. The image need not be a
# multiple of the window. Where windows overlap, `"gaussian"` trusts the centre of each more than its border.

# %%
windows = fs.SlidingSlicer((128, 128, -1), overlap=0.25, unslice_mode="gaussian")
find_edges = fs.sliced(model, windows)
edges = find_edges(photo)
print(f"{photo.shape} in, {edges.shape} out")

Path("out").mkdir(exist_ok=True)
plt.imsave("out/01_edges.png", edges[..., 0], cmap="gray")

# %% [markdown]
# ## Look before you run
#
# A plan comes from shapes alone, with no call of the model. It tells you what a long job will cost.

# %%
plan = find_edges.plan(photo)
print(plan)
print("The last window:", plan.windows[-1])
figure = fs.plot_plan(plan, photo)
figure.savefig("out/01_plan.png")

# %% [markdown]
# ## Skip what is not worth a call
#
# The model never sees a piece for which `skip` is true. Cells that no other piece covers get `fill`.

# %%
half_blank = photo.copy()
half_blank[:, 300:] = 0
calls = []


def counted(tile):
    calls.append(tile.shape)
    return model(tile)


thrifty = fs.SlidingSlicer((128, 128, -1), overlap=0.25, skip=lambda tile: not tile.any(), fill=0)
fs.sliced(counted, thrifty)(half_blank)
print(f"With half the image blank, the model ran on {len(calls)} of {len(plan)} pieces")

# %% [markdown]
# ## A change of size is never guessed
#
# Shapes cannot tell a model that shrinks its input from one that crops it. The error says what to declare.


# %%
def halve(tile):
    return tile[::2, ::2]


try:
    fs.sliced(halve, fs.SlidingSlicer((128, 128, -1)))(photo)
except fs.SlicingError as error:
    print("Refused:", error)

small = fs.sliced(halve, fs.SlidingSlicer((128, 128, -1), scale=0.5))(photo)
print(f"With scale=0.5: {small.shape}, the same as halving it whole: {np.array_equal(small, halve(photo))}")
