# %% [markdown]
# # Your own slicer
#
# No built-in slicer deals a signal out like cards: sample 0 to the first piece, sample 1 to the second, and so on
# round. Each piece is then the whole signal at a lower rate, so an ordinary filter on the pieces is a *dilated* filter
# on the whole. We write that slicer twice.

# %%
import numpy as np

import fe_slicing as fs

signal = np.random.default_rng(0).normal(size=1001)


def smooth(x):
    return np.convolve(x, [1, 2, 1], mode="same")


dilated = np.convolve(signal, [1, 0, 0, 2, 0, 0, 1], mode="same")

# %% [markdown]
# ## The plain hooks
#
# `_slice_batch` turns one array into a list of pieces, and `_unslice_batch` turns a list of results into one array.
# That is enough for `sliced` and for a Network. Pass the other arguments on, so that users can name keys and modes.


# %%
class Deal(fs.Slicer):
    def __init__(self, hands, **options):
        super().__init__(**options)
        self.hands = hands

    def _slice_batch(self, batch):
        return [batch[hand :: self.hands] for hand in range(self.hands)]

    def _unslice_batch(self, slices, key):
        merged = np.empty((sum(map(len, slices)), *slices[0].shape[1:]), slices[0].dtype)
        for hand, piece in enumerate(slices):
            merged[hand :: self.hands] = piece
        return merged


print("Plain hooks match the dilated filter:", np.allclose(fs.sliced(smooth, Deal(3))(signal), dilated))

# %% [markdown]
# ## The streaming hooks
#
# The plain hooks hold every result until the last is in. The streaming hooks let each one go at once:
#
# - `_plan` says where the pieces lie, from shapes alone.
# - `_merger` makes an object that takes the results one at a time.
#
# All that is known about a batch lives in those two objects, so threads can share the slicer.


# %%
class DealPlan(fs.Plan):
    def __init__(self, length, hands):
        self.length, self.hands = length, hands

    def __len__(self):
        return self.hands

    def window(self, index):
        return (slice(index, self.length, self.hands),)


class DealMerger(fs.Merger):
    def __init__(self, plan, fill):
        self.plan, self.fill, self.merged = plan, fill, None

    def add(self, index, value):
        if self.merged is None:  # Only a result can tell the output's dtype and its other axes.
            self.all_skipped(index, value)
        self.merged[self.plan.window(index)] = value

    def all_skipped(self, index, sample):  # Under a mask or a `skip`, some pieces never come, or none does.
        self.merged = np.full((self.plan.length, *sample.shape[1:]), self.fill, sample.dtype)

    def result(self):
        return self.merged


class StreamingDeal(fs.Slicer):
    def __init__(self, hands, **options):
        super().__init__(**options)
        self.hands = hands

    def _plan(self, context):
        return DealPlan(context.shape[0], self.hands)

    def _merger(self, context):
        return DealMerger(context.plan, context.fill)


streaming = fs.sliced(smooth, StreamingDeal(3))
print("Streaming hooks match the dilated filter:", np.allclose(streaming(signal), dilated))
print("Windows:", streaming.plan(signal).windows)

# %% [markdown]
# ## Check it
#
# `check_slicer` belongs in your tests. It checks that cutting and merging gives the example back, that inputs are
# left alone, that skipped pieces do no harm, that the slicer can be reused and pickled, and that frameworks agree.
# These two merge with NumPy, so we name that backend only. Give it an example with distinct values and an awkward
# length.

# %%
example = np.arange(22.0).reshape(11, 2)
for slicer in (Deal(3), StreamingDeal(3)):
    fs.check_slicer(slicer, example, backends="np")
    print(type(slicer).__name__, "passes")

# %% [markdown]
# Here is an easy mistake: joining the results end to end. The shape is right, so only the values give it away.


# %%
class Misdeal(Deal):
    def _unslice_batch(self, slices, key):
        return fs.concat(slices)


try:
    fs.check_slicer(Misdeal(3), example, backends="np")
except AssertionError as error:
    print("Caught:", error)
