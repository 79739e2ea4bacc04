# %% [markdown]
# # A 3-D volume through a 2-D model
#
# `AxisSlicer` takes a volume apart along one axis, so that the model sees plain images, and stacks the results
# again. The volume here is a ball in heavy noise. To leave training out of it, the model is one convolution with
# its weights set to a 5 x 5 average: whatever it scores above 0.5 counts as ball.

# %%
import keras
import numpy as np
import torch

import fe_slicing as fs

z, y, x = np.indices((40, 64, 72))
ball = (z - 20) ** 2 + (y - 30) ** 2 + (x - 38) ** 2 < 16**2
volume = (ball + np.random.default_rng(0).normal(0, 1, ball.shape)).astype("float32")


def report(name, scores):
    found = scores.squeeze() > 0.5
    print(f"{name}: {scores.shape}, Dice {2 * (found & ball).sum() / (found.sum() + ball.sum()):.3f}")


report("No model", volume)

# %% [markdown]
# ## PyTorch
#
# The layout is (batch, channel, depth, height, width), so depth is axis 2. Pieces are converted to the model's
# framework and device, and the result comes back as the input came: here, as NumPy. `slices_per_call` joins eight
# planes into one batch.

# %%
torch_model = torch.nn.Conv2d(1, 1, 5, padding="same", bias=False)
torch.nn.init.constant_(torch_model.weight, 1 / 25)

channels_first = volume[None, None]
from_torch = fs.sliced(torch_model, fs.AxisSlicer(2), slices_per_call=8)(channels_first)
report("PyTorch", from_torch)

# %% [markdown]
# ## Keras
#
# Channels come last, so depth is axis 1. Nothing else changes.

# %%
average = keras.layers.Conv2D(1, 5, padding="same", kernel_initializer=keras.initializers.Constant(1 / 25))
keras_model = keras.Sequential([keras.Input((None, None, 1)), average])

from_keras = fs.sliced(keras_model, fs.AxisSlicer(1), slices_per_call=8)(volume[None, ..., None])
report("Keras", from_keras)
print(f"The frameworks differ by at most {np.abs(from_torch.squeeze() - from_keras.squeeze()).max():.1e}")

# %% [markdown]
# ## When even one plane is too big
#
# Slide a window that is one plane deep. `squeeze_window` removes that axis before the model and restores it after.

# %%
windows = fs.SlidingSlicer((-1, -1, 1, 32, 32), overlap=0.25, unslice_mode="gaussian", squeeze_window=True)
in_windows = fs.sliced(torch_model, windows, slices_per_call=32)
print(in_windows.plan(channels_first))
report("In windows", in_windows(channels_first))

# %% [markdown]
# ## Three views are better than one
#
# A 2-D model knows nothing of the neighbouring planes. Averaging its results along all three axes brings some of
# that context back.

# %%
views = [fs.sliced(torch_model, fs.AxisSlicer(axis), slices_per_call=8)(channels_first) for axis in (2, 3, 4)]
report("Three views", np.mean(views, axis=0))
