from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import fe_slicing as fs
from tests.support import Halves, Recorder, close, every_backend, identity, in_numpy, noise, run, same


def through_network(fn, slicer, x, **options):
    return fs.Network([fs.ModelOp(fn, "x", "y")], slicers=[slicer], **options).transform({"x": x}, "infer")["y"]


@every_backend
@pytest.mark.parametrize("slices_per_call", [1, 2])
def test_plain_hooks_work_everywhere(backend, slices_per_call):
    x = noise(6, 2)
    same(run(np.square, Halves(), x, backend, slices_per_call=slices_per_call), x**2)
    model = in_numpy(np.square, backend)
    same(
        through_network(model, Halves("x", "y"), fs.to_tensor(x, backend), slices_per_call=slices_per_call),
        x**2,
    )


class Doubled(fs.SlidingSlicer):
    def _slice_batch(self, batch):
        return [2 * piece for piece in super()._slice_batch(batch)]


class Shifted(fs.SlidingSlicer):
    def _unslice_batch(self, slices, key):
        return super()._unslice_batch(slices, key) + 1


class Framed(fs.SlidingSlicer):
    def _slice_batch(self, batch):
        return super()._slice_batch(fs.concat([batch, batch], axis=1))

    def _unslice_batch(self, slices, key):
        return super()._unslice_batch(slices, key)[:, 9:]


class Tripled(fs.SlidingSlicer):
    def slice_batches(self, batches):
        return super().slice_batches(tuple(3 * batch for batch in batches))


@every_backend
@pytest.mark.parametrize("slices_per_call", [1, 3])
@pytest.mark.parametrize(
    ("cls", "effect"),
    [(Doubled, lambda x: 2 * x), (Shifted, lambda x: x + 1), (Framed, identity), (Tripled, lambda x: 3 * x)],
)
def test_an_override_of_a_built_in_is_never_bypassed(backend, cls, effect, slices_per_call):
    x, slicer = noise(2, 9), cls((-1, 4), 2, slice="x", unslice="y")
    close(run(identity, cls((-1, 4), 2), x, backend, slices_per_call=slices_per_call), effect(x))
    close(
        through_network(identity, slicer, fs.to_tensor(x, backend), slices_per_call=slices_per_call),
        effect(x),
    )
    pieces = [{"y": piece["x"]} for piece in fs.forward_slicers([slicer], {"x": x})]
    close(fs.reverse_slicers([slicer], pieces)["y"], effect(x))
    close(fs.reverse_slicers([slicer], pieces, {"x": x})["y"], effect(x))


def test_overrides_keep_skips_weights_and_counts():
    class EveryOther(fs.AxisSlicer):
        def _slice_batch(self, batch):
            return super()._slice_batch(batch)[::2]

    class Negated(fs.MeanUnslicer):
        def _unslice_batch(self, slices, key):
            return -super()._unslice_batch(slices, key)

    x = np.arange(5.0)
    same(fs.sliced(identity, EveryOther(0))(x), x[::2])
    assert fs.sliced(np.mean, [fs.ConcatSlicer(4), Negated()])(x) == -2
    for cls, expected in ((Shifted, [1, 2, 0, 0]), (Doubled, [0, 2, -1, -1])):
        assert fs.sliced(identity, cls((2,), skip=lambda p: p[0] > 0, fill=-1))(x[:4]).tolist() == expected


def test_a_plugin_that_keeps_the_last_shape_works_inside_a_nest():
    class Flattened(fs.Slicer):
        def _slice_batch(self, batch):
            self.shape = batch.shape
            return list(batch.reshape(-1, 1, 2))

        def _unslice_batch(self, slices, key):
            return np.concatenate(slices).reshape(self.shape)

    x = noise(5, 2, 2)
    same(fs.sliced(identity, fs.NestedSlicer(fs.ConcatSlicer(3), Flattened()), slices_per_call=4)(x), x)


def test_a_plugin_in_a_network_sees_the_models_framework():
    class Chunks(fs.Slicer):
        def _slice_batch(self, batch):
            return batch.chunk(2)

        def _unslice_batch(self, slices, key):
            return torch.cat(slices)

    x = noise(4, 3)
    same(through_network(torch.nn.Identity(), Chunks("x", "y"), x), x)


class Alternate(fs.Slicer):
    class Phases(fs.Plan):
        def __init__(self, length):
            self.length = length

        def __len__(self):
            return 2

        def window(self, index):
            return (slice(index, self.length, 2),)

    class Weave(fs.Merger):
        def __init__(self, plan):
            self.plan, self.parts = plan, []

        def add(self, index, value):
            self.parts.append(value)

        def result(self):
            woven = np.empty((self.plan.length, *self.parts[0].shape[1:]), self.parts[0].dtype)
            woven[::2], woven[1::2] = self.parts
            return woven

    def _plan(self, context):
        return self.Phases(context.shape[0])

    def _merger(self, context):
        return self.Weave(context.plan)


def test_streaming_hooks_give_the_plain_ones_and_are_safe_from_reused_buffers():
    x, buffer, slicer = noise(6, 2), np.empty((3, 2), "float32"), Alternate()
    same(fs.sliced(lambda p: np.add(p, 1, out=buffer), slicer)(x), x + 1)
    same(slicer._unslice_batch(slicer._slice_batch(x), 0), x)
    close(fs.sliced(np.mean, [slicer, fs.MeanUnslicer()])(x[:5]), x[:5].mean())


def test_one_slicer_serves_eight_threads_with_different_shapes():
    slicer = Shifted((-1, 4), 3, slice="x", unslice="y", unslice_mode="hann")
    plain = fs.SlidingSlicer((-1, 4), 3, slice="x", unslice="y")
    network = fs.Network([fs.ModelOp(identity, "x", "y")], slicers=[plain])

    def work(thread):
        x = noise(thread + 1, 9 + 5 * thread, seed=thread)
        for _ in range(25):
            close(network.transform({"x": x}, "infer")["y"], x)
            close(through_network(identity, slicer, x), x + 1)
            close(plain._unslice_batch(plain._slice_batch(x), "y"), x)
        return thread

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == list(range(8))


def test_keys_need_their_hooks():
    class CutsOnly(fs.Slicer):
        def _slice_batch(self, batch):
            return [batch]

    assert CutsOnly("x", unslice=None).unslice_inputs == []
    with pytest.raises(NotImplementedError, match="unslice=None"):
        CutsOnly("x")
    with pytest.raises(NotImplementedError, match="_slice_batch"):
        fs.Slicer("x")
    with pytest.raises(TypeError, match="abstract"):
        fs.Slicer()


def test_forward_and_reverse():
    batch = {"x": noise(5, 2), "y": noise(3, 2), "name": ["a"], "kept": noise(5)}
    slicers = [
        fs.ConcatSlicer(2, slice=("x", "kept"), unslice=("x", "absent")),
        fs.AxisSlicer(0, "y"),
        fs.MeanUnslicer("loss"),
    ]
    pieces = fs.forward_slicers(slicers, batch)
    assert [piece["name"] is batch["name"] for piece in pieces] == [True] * 3
    assert slicers[0].minibatch_size == 3
    result = fs.reverse_slicers(slicers, [{**piece, "loss": i, "new": i} for i, piece in enumerate(pieces)], batch)
    same(result["x"], batch["x"])
    same(result["y"], batch["y"])
    assert (result["loss"], result["new"], "absent" in result) == (1, 0, False)
    assert result["kept"] is batch["kept"]


def test_original_data_decides_the_shape_before_the_last_cut_does():
    slicers, x = [fs.SlidingSlicer((4,), slice="x", skip=lambda p: p[0] == 4, fill=-1)], np.arange(10.0)
    pieces = fs.forward_slicers(slicers, {"x": x})
    assert len(pieces) == 2
    fs.forward_slicers(slicers, {"x": noise(30)})
    assert fs.reverse_slicers(slicers, pieces, {"x": x})["x"].tolist() == [0, 1, 2, 3, -1, -1, 6, 7, 8, 9]
    with pytest.raises(fs.SlicingError, match="expected 8 pieces"):
        fs.reverse_slicers(slicers, pieces, {})


def test_slicers_that_cannot_run_side_by_side():
    for slicers, message in [
        ([fs.AxisSlicer(0, "x"), fs.AxisSlicer(1, "x", None)], "'x' is sliced twice"),
        ([fs.AxisSlicer(0, "x"), fs.MeanUnslicer("x")], "'x' is unsliced twice"),
        ([fs.MeanUnslicer("x")], "nothing is sliced"),
    ]:
        with pytest.raises(ValueError, match=message):
            fs.sanity_assert_slicers(slicers)
    model = Recorder()
    with pytest.raises(fs.SlicingError, match=r"AxisSlicer cuts \[0\] into 3, ConcatSlicer cuts \[1\] into 2"):
        fs.sliced(model, [fs.AxisSlicer(0, 0), fs.ConcatSlicer(2, slice=1)])(noise(3), noise(3))
    assert model.calls == []


@pytest.mark.parametrize(
    "slicer",
    [
        Halves(),
        fs.AxisSlicer(0),
        fs.ConcatSlicer(2),
        fs.SlidingSlicer((4,)),
        fs.HaloSlicer((4,), 1),
        fs.FlipSlicer(0),
        fs.NestedSlicer(fs.AxisSlicer(0), fs.AxisSlicer(0)),
        fs.MeanUnslicer(),
        fs.SumUnslicer(),
        fs.StackUnslicer(),
    ],
)
def test_a_subclass_cannot_overwrite_private_state_by_chance(slicer):
    state = [name for name in dir(slicer) if name in vars(slicer) or not callable(getattr(slicer, name))]
    assert [name for name in state if name[0] == "_" and not name.startswith(("__", "_fe_"))] == []


def test_a_subclass_may_use_the_obvious_private_names():
    class Pyramid(fs.ConcatSlicer):
        def __init__(self):
            super().__init__(2)
            self._size, self._axis, self._levels, self._skip = 100, 1, 3, 1

    same(fs.sliced(np.cumsum, Pyramid())(np.ones(5, int)), np.array([1, 2, 1, 2, 1]))


class MergesHigher(fs.NestedSlicer):
    def _unslice_batch(self, slices, key):
        return super()._unslice_batch(slices, key) + 100


class CutsHigher(fs.NestedSlicer):
    def _slice_batch(self, batch):
        return [piece + 100 for piece in super()._slice_batch(batch)]


@pytest.mark.parametrize("cls", [MergesHigher, CutsHigher])
@pytest.mark.parametrize("modes", [(None, None), (None, "train"), ("train", None)])
def test_an_override_on_a_nesting_holds_whichever_levels_are_on(cls, modes):
    def nested(**keys):
        return cls(fs.ConcatSlicer(5, mode=modes[0], **keys), fs.SlidingSlicer((4,), mode=modes[1], **keys))

    x = noise(10)
    close(fs.sliced(identity, nested())(x), x + 100)
    network = fs.Network([fs.LambdaOp(identity, "x", "y")], slicers=nested(slice="x", unslice="y"))
    close(network.transform({"x": x}, "infer")["y"], x + 100)


def test_a_nesting_merges_when_the_keys_of_one_level_are_absent():
    outer, inner = fs.SlidingSlicer((4,), slice="x", unslice="y"), fs.ConcatSlicer(2, slice="label", unslice="y")
    network = fs.Network([fs.LambdaOp(identity, "x", "y")], slicers=fs.NestedSlicer(outer, inner))
    close(network.transform({"x": noise(10)}, "infer")["y"], noise(10))
