# %% [markdown]
# # Counting instances
#
# A model that gives each object an id starts again from 1 in every tile. `InstanceUnslicer` joins the ids that are one
# object, and numbers them through the whole picture.

# %%
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy import ndimage
from skimage import data, feature, filters, segmentation

import fe_slicing as fs

# %% [markdown]
# ## Objects that touch
#
# The photograph shows 24 coins from Pompeii. It is from the Brooklyn Museum's collection, and ships with scikit-image.
# Their outlines are grown until they touch, as cells do, and a watershed parts them again.

# %%
photo = data.coins()
coins = ndimage.binary_opening(ndimage.binary_fill_holes(feature.canny(photo, 3, 10, 80)), iterations=3)
mask = ndimage.distance_transform_edt(~coins) < 9


def watershed(mask):
    distance = ndimage.distance_transform_edt(mask)
    peaks = feature.peak_local_max(filters.gaussian(distance, 3), 12, threshold_abs=8, exclude_border=False)
    markers = np.zeros(mask.shape, "int32")
    markers[tuple(peaks.T)] = np.arange(1, len(peaks) + 1)
    return segmentation.watershed(-distance, markers, mask=mask)


# %% [markdown]
# The model must see enough of an object to tell it from its neighbours. These are 55 to 80 pixels across, so try a few
# halos on a sample that fits whole, and take one at which the count has settled.

# %%
print(f"Whole: {watershed(mask).max()} objects")
for halo in (2, 10, 40):
    ids = fs.sliced(watershed, [fs.HaloSlicer((64, 64), halo), fs.InstanceUnslicer()])(mask)
    print(f"halo={halo}: {ids.max()} objects")
pasted = fs.sliced(watershed, fs.HaloSlicer((64, 64), 40))(mask)
print(f"Each tile's own ids, pasted together: {pasted.max()} ids")

figure, panels = plt.subplots(1, 3, figsize=(15, 4.2), layout="constrained")
colours = np.vstack([[0, 0, 0], np.random.default_rng(0).uniform(0.2, 1, (100, 3))])
shown = {"The photograph": photo, "Each tile's own ids": colours[pasted], "InstanceUnslicer": colours[ids]}
for panel, (title, picture) in zip(panels, shown.items(), strict=True):
    panel.imshow(picture, cmap="gray")
    panel.set(title=title, xticks=[], yticks=[])
Path("out").mkdir(exist_ok=True)
figure.savefig("out/10_instances.png")

# %% [markdown]
# ## Connected components, on disk
#
# With `threshold=0` one shared cell joins two ids, so a halo of 1 is enough for objects of any size, and the ids are
# SciPy's own. `store` does the same for an array that does not fit in memory. This is NASA's Hubble eXtreme Deep Field.

# %%
sky = data.hubble_deep_field().mean(-1) > 60
count = fs.sliced(lambda tile: ndimage.label(tile)[0], [fs.HaloSlicer((128, 128), 1), fs.InstanceUnslicer(threshold=0)])
with tempfile.TemporaryDirectory() as folder:
    stored = count.store(Path(folder) / "ids.zarr", sky, memory="4MB")[...]
print(f"Stored {stored.max()} lights. Equal to labelling it whole: {np.array_equal(stored, ndimage.label(sky)[0])}")
