# %% [markdown]
# # Training on patches
#
# The usual recipe for volumes that do not fit: train on random patches, many of which hold the object, and evaluate
# whole volumes through blended windows. One Estimator does both, since each slicer has a mode.
#
# The volumes are made up. Each has noise, one small bright ball, which is to be found, and some thin rods that are just
# as bright, so that no threshold will do.

# %%
import numpy as np
import torch
from torch import nn

import fe_slicing as fs

np.random.seed(0)
torch.manual_seed(0)
SIDE = 48


def volume():
    cells = np.moveaxis(np.indices((SIDE,) * 3), 0, -1)
    ball = np.linalg.norm((cells - np.random.uniform(6, SIDE - 6, 3)) / np.random.uniform(4, 6, 3), axis=-1) < 1
    bright = ball.copy()
    for axis in [0, 1, 2] * 2:
        bright |= np.linalg.norm(np.delete(cells, axis, -1) - np.random.uniform(0, SIDE, 2), axis=-1) < 1.5
    return (bright + np.random.normal(0, 0.5, ball.shape)).astype("float32")[None], ball.astype("int64")[None]


x, y = map(np.stack, zip(*(volume() for _ in range(24)), strict=True))
train = fs.NumpyDataset({"x": x, "y": y})
held_out, test = train.split(3, 5, seed=0)
print(f"The object fills at most {y.mean((1, 2, 3, 4)).max():.2%} of a volume")

# %% [markdown]
# ## The Network
#
# In `train`, each batch gives eight patches. The 1 in their size means that each comes from one sample, and half of
# them are sure to hold the object. The model sees all eight in one call, and the optimizer steps once.
#
# In the other modes, the windows' logits are blended into whole volumes. Dice is no mean over cells, so a loss that
# scores a whole volume goes in `pops`, which run after the merge.


# %%
def make_model():
    def block(inputs, outputs, dilation):
        return nn.Conv3d(inputs, outputs, 3, padding=dilation, dilation=dilation), nn.LeakyReLU()

    return nn.Sequential(*block(1, 8, 1), *block(8, 8, 2), *block(8, 8, 1), nn.Conv3d(8, 2, 1))


model = fs.build(make_model, "adam", model_name="net")
network = fs.Network(
    ops=[
        fs.ModelOp(model, "x", "logits"),
        fs.CrossEntropy(("logits", "y"), "ce", mode="train", from_logits=True),
        fs.DiceLoss(("logits", "y"), "dice", mode="train", from_logits=True),
        fs.LambdaOp(torch.add, ("ce", "dice"), "loss", mode="train"),
        fs.UpdateOp(model, "loss", merge_grad="batch", clip_norm=1.0),
    ],
    pops=[fs.DiceLoss(("logits", "y"), "loss", mode=("eval", "test"), from_logits=True)],
    slicers=[
        fs.PatchSlicer((1, -1, 16, 16, 16), 8, slice=("x", "y"), mode="train", foreground="y"),
        fs.MeanUnslicer("loss", mode="train"),
        fs.SlidingSlicer(
            (-1, -1, 32, 32, 32), overlap=0.5, unslice_mode="gaussian", slice="x", unslice="logits", mode="!train"
        ),
    ],
    slices_per_call=8,
)

# %% [markdown]
# ## The run
#
# The rate rises for 10 steps and then falls along a cosine. Class 0 is the background, whose Dice is near 1 whatever
# the model does, so the saver watches the object's own. To see the curves, run `tensorboard --logdir out/11_logs`.

# %%
EPOCHS, STEPS = 8, 80
traces = [
    fs.LRScheduler(model, lambda step: fs.cosine_decay(step, EPOCHS * STEPS - 9, 1e-2, start=10, warmup=True)),
    fs.Dice("y", "logits", channel_mapping={1: "object"}, from_logits=True),
    fs.BestModelSaver(model, "out", metric="Dice_object", load_best_final=True),
    fs.TensorBoard("out/11_logs", update_freq=10),
]
pipeline = fs.Pipeline(train, held_out, test, batch_size={"train": 2, "eval": 1, "test": 1})
estimator = fs.Estimator(pipeline, network, EPOCHS, train_steps_per_epoch=STEPS, traces=traces, log_steps=0)
estimator.fit("balls")

# %% [markdown]
# The evaluation volumes chose the best weights, so the fair score is that of the test volumes.

# %%
[score] = estimator.test().history["test"]["Dice_object"].values()
print(f"Held-out Dice of the object: {score:.3f}")
print("The best weights are in", traces[2].model_path)
