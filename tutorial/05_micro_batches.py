# %% [markdown]
# # Training in micro-batches
#
# When a batch does not fit in memory, cut it into micro-batches and step the optimizer once for all of them. Done
# with the right weights, that is the same training as on the whole batch.
#
# The data is the UCI set of handwritten digits, by E. Alpaydin and C. Kaynak, which ships with scikit-learn.

# %%
import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

import fe_slicing as fs

images, digits = load_digits(return_X_y=True)
order = np.random.default_rng(0).permutation(len(digits))
train, held_out = ({"x": (images[rows] / 16).astype("float32"), "y": digits[rows]} for rows in np.split(order, [1400]))

# %% [markdown]
# ## A Network with slicers
#
# A Network is a list of ops that read and write the keys of a batch. Its slicers say which keys to cut, and how to
# merge each result: predictions are joined, and losses averaged. 100 rows in pieces of 32 leave a last piece of 4,
# and both the loss and the gradient give that piece the smaller weight that it deserves.


# %%
def make_network(micro_batch=None, merge_grad=None):
    torch.manual_seed(0)
    model = fs.build(
        lambda: nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10)),
        lambda weights: torch.optim.SGD(weights, lr=0.2, momentum=0.9),
    )
    ops = [
        fs.ModelOp(model, "x", "scores"),
        fs.CrossEntropy(("scores", "y"), "loss", from_logits=True),
        fs.UpdateOp(model, "loss", merge_grad=merge_grad),
    ]
    if micro_batch is None:
        return model, fs.Network(ops)
    slicers = [fs.ConcatSlicer(micro_batch, slice=("x", "y"), unslice="scores"), fs.MeanUnslicer("loss")]
    return model, fs.Network(ops, slicers=slicers)


# %% [markdown]
# ## One step, three ways
#
# By default the optimizer steps once for each batch. `merge_grad=1` steps on every piece, which is simply training
# with smaller batches.


# %%
def weights_after_one_step(**options):
    model, network = make_network(**options)
    network.transform({key: rows[:100] for key, rows in train.items()}, "train")
    return nn.utils.parameters_to_vector(model.parameters()).detach()


whole = weights_after_one_step()
for merge_grad in (None, 1):
    gap = (weights_after_one_step(micro_batch=32, merge_grad=merge_grad) - whole).abs().max()
    print(f"merge_grad={merge_grad!r}: the weights differ from a whole-batch step by {gap:.1e}")

# %% [markdown]
# The match holds when the model treats samples independently and the loss is one mean. Where it would not, as
# with batch norm or a class-weighted torch loss, the Network refuses before the first update and says what to pass.
#
# ## The whole run
#
# A Pipeline makes the batches, and an Estimator runs the epochs. Traces such as `Accuracy` see merged batches.

# %%
model, network = make_network(micro_batch=32)
sizes = set()
model.register_forward_pre_hook(lambda module, inputs: sizes.add(len(inputs[0])))

pipeline = fs.Pipeline(fs.NumpyDataset(train), fs.NumpyDataset(held_out), batch_size=100)
estimator = fs.Estimator(pipeline, network, epochs=6, traces=fs.Accuracy("y", "scores"), log_steps=None)
history = estimator.fit("digits").history["eval"]

for step, accuracy in history["accuracy"].items():
    print(f"Step {step}: held-out loss {history['loss'][step]:.3f}, accuracy {accuracy:.3f}")
print(f"The model never saw more than {max(sizes)} rows at once")

# %% [markdown]
# Prediction goes through the same slicers, and needs no labels.

# %%
print("Predicted:", network.predict_on_batch(held_out["x"])[:10].argmax(-1))
print("True:     ", held_out["y"][:10])
