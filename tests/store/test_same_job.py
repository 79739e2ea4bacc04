"""A resume goes on with the same job, or refuses and leaves the earlier work as it was."""

import contextlib
import functools
import itertools
import random
import shutil
import tracemalloc
import types
from pathlib import Path

import dask.array
import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf
import torch
import zarr

import fe_slicing as fs
from fe_slicing.store._checksums import checksum
from fe_slicing.store._file_sink import FileWriter
from tests.slicer.public_windows import Listed
from tests.store.test_resume import contents
from tests.support import Lazy, Recorder, close, every_backend, identity, noise, same

X, TILES = noise(64, 48), fs.SlidingSlicer((8, 8))
DATA = Path(__file__).parents[1] / "data"


class Job:
    """A store that has been begun, and either stopped after six blocks or finished."""

    def __init__(self, out, is_finished):
        self.out, self.is_finished = out, is_finished

    def begin(self, tiled, *args, **options):
        real, blocks = FileWriter.write, itertools.count()
        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(InterruptedError):

            def write(*arguments):
                if next(blocks) == 6 and not self.is_finished:
                    raise InterruptedError
                real(*arguments)

            patch.setattr(FileWriter, "write", write)
            tiled.store(self.out, *args, **options)
        assert self.out.exists() == self.is_finished

    def resume(self, tiled, *args, **options):
        return np.array(tiled.store(self.out, *args, resume=True, **options)[...])

    def refuses(self, cause, tiled, *args, **options):
        before = self._files()
        with pytest.raises(fs.SlicingError, match=f"Cannot resume.*{cause}.*overwrite=True"):
            self.resume(tiled, *args, **options)
        assert self._files() == before

    def _files(self):
        return {name: data for name, data in contents(self.out.parent).items() if name.name != "lock"}


@pytest.fixture(params=["unfinished.npy", "finished.npy"])
def job(request, tmp_path):
    return Job(tmp_path / "job" / request.param, request.param.startswith("finished"))


def edited(x, cell):
    x = x.copy()
    x[cell] = np.nextafter(x[cell], 9)
    return x


@pytest.mark.parametrize("name", ["out.npy", "out.zarr"])
@pytest.mark.parametrize(
    "slicer",
    [
        TILES,
        fs.SlidingSlicer((8, 8), 5, "wrap"),
        fs.HaloSlicer((8, 8), 2, pad_mode="mirror"),
        fs.AxisSlicer(1),
        fs.NestedSlicer(fs.ConcatSlicer(16), fs.SlidingSlicer((8, 8), 4)),
        fs.MaskedSlicer(fs.SlidingSlicer((8, 8), 4), np.ones((2, 2))),
    ],
)
def test_the_last_bit_of_any_cell_is_noticed(tmp_path, name, slicer):
    job, tiled = Job(tmp_path / name, True), fs.sliced(np.negative, slicer)
    job.begin(tiled, X)
    for cell in [(0, 0), (63, 47), (17, 31)]:
        job.refuses("input 0 holds other values", tiled, edited(X, cell))
    close(job.resume(tiled, X), -X)


def test_only_what_finished_work_has_read_must_stay(tmp_path):
    job, tiled = Job(tmp_path / "out.npy", False), fs.sliced(np.cumsum, fs.HaloSlicer((4,), 2, pad_mode="wrap"))
    job.begin(tiled, x := noise(40))  # Six tiles are written. Their halos reach cell 25, and wrap around to 38.
    for cell in (25, 38):
        job.refuses("holds other values", tiled, edited(x, cell))
    x[26:38] = 5
    same(job.resume(tiled, x), tiled(x))


def test_cells_that_a_mask_leaves_out_may_change(job):
    mask = np.ones((8, 6), bool)
    mask[0, 1] = False
    tiled, x = fs.sliced(np.negative, fs.MaskedSlicer(TILES, "mask")), X.copy()
    job.begin(tiled, x, kwargs={"mask": mask})
    job.refuses("the mask keeps", tiled, x, kwargs={"mask": mask[::-1]})
    job.refuses("holds other values", tiled, edited(x, (0, 16)), kwargs={"mask": mask})
    x[:8, 8:16] = 9
    same(job.resume(tiled, x, kwargs={"mask": mask.repeat(2, 0)}), tiled(x, mask=mask))


def test_a_plugins_own_cut_may_read_anywhere(job):
    class Shifted(Listed):
        def cut(self, array, index):
            return array[self.window(index)] + array[-1:]

    class Windows(fs.SlidingSlicer):
        def _plan(self, context):
            return Shifted([[(at, at + 4)] for at in range(0, 40, 4)])

    job.begin(tiled := fs.sliced(identity, Windows((4,))), x := noise(40))
    job.refuses("input 0", tiled, edited(x, -1))
    same(job.resume(tiled, x), x + x[-1])


@every_backend
def test_the_same_values_in_another_container_are_the_same_input(job, backend, tmp_path):
    job.begin(tiled := fs.sliced(lambda p: -p, TILES), fs.to_tensor(X, backend))
    stored = zarr.create_array(tmp_path / "in.zarr", data=X, chunks=(5, 7))
    for x in (np.asfortranarray(X.astype(">f4")), stored, dask.array.from_zarr(stored), Lazy(X)):
        same(job.resume(tiled, x), -X)


@pytest.mark.parametrize("workers", [1, 2])
def test_large_blocks_are_checked_too(job, workers):
    x, tiled = noise(10, 700, 800), fs.sliced(np.negative, fs.SlidingSlicer((1, -1, -1)), workers=workers)
    job.begin(tiled, Lazy(x[:, ::-1]))
    job.refuses("holds other values", tiled, edited(x[:, ::-1], (5, 699, 1)))
    same(job.resume(tiled, x[:, ::-1]), -x[:, ::-1])


def test_every_array_of_a_nested_input_is_checked(job):
    tiled = fs.sliced(lambda d: d["a"] + d["b"], TILES)
    job.begin(tiled, {"a": X, "b": X})
    job.refuses(r"input 0\['b'\] holds", tiled, {"a": X, "b": edited(X, (1, 1))})


def test_a_first_run_reads_no_more_and_a_resume_keeps_its_budget(tmp_path):
    x, side = Lazy(noise(600, 600)), Lazy(noise(700, 700))
    tiled = fs.sliced(lambda p, side: p, fs.SlidingSlicer((20, 20)))
    tiled.store(tmp_path / "out.npy", x, kwargs={"side": side})
    assert sum(x.reads) <= 600 * 600 + 20 * 20 + 1  # The first piece is read once more, to learn the outputs.
    tracemalloc.start()
    try:
        result = tiled.store(tmp_path / "out.npy", x, kwargs={"side": side}, resume=True, memory="600kB")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 600_000
    same(np.array(result), x[:, :])


@pytest.mark.parametrize(
    ("then", "equal", "other"),
    [
        (2, np.float32(2), 2.0000001),
        ("a" * 999 + "b" + "a" * 999, "a" * 999 + "b" + "a" * 999, "a" * 1999),
        ([1, 2], (1, 2), [2, 1]),
        ({"a": X, "b": None}, {"b": None, "a": torch.from_numpy(X)}, {"a": edited(X, (9, 9)), "b": None}),
        (Lazy(X), X, Lazy(edited(X, (63, 0)))),
        ({"x", "y"}, {"y", "x"}, {"x"}),
        (scipy.sparse.eye_array(4).tocsr(), scipy.sparse.eye_array(4).tocsr(), scipy.sparse.eye_array(4, k=1).tocsr()),
        (jax.random.key(0), jax.random.key(0), jax.random.key(1)),
        (np.array(["a", "b"], object), np.array(["a", "b"], object), np.array(["a", "c"], object)),
        (object(), object(), None),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_uncut_argument_is_checked_even_where_the_sampled_pieces_agree(job, then, equal, other):
    tiled = fs.sliced(lambda p, option=None: -p, TILES)
    job.begin(tiled, X, kwargs={"option": then})
    job.refuses("input 'option' was", tiled, X, kwargs={"option": other})
    job.refuses("input 'option' was .* absent", tiled, X)
    same(job.resume(tiled, X, kwargs={"option": equal}), -X)


def test_a_string_is_not_given_away_and_a_log_may_grow(job):
    tiled, kwargs = fs.sliced(lambda p, token, log: log.append(1) or p, TILES), {"token": "open sesame", "log": []}
    job.begin(tiled, X, kwargs=kwargs)
    assert not any(b"sesame" in data for data in contents(job.out.parent).values())
    same(job.resume(tiled, X, kwargs=kwargs), X)


def net_of(framework, nudge=0.0):
    """A model that gives the same to within 1e-5, whatever the nudge."""
    weights = noise(8, 8, seed=1) + np.float32(nudge)
    if framework == "torch":
        net = torch.nn.Linear(8, 8, bias=False)
        net.weight.data = torch.from_numpy(weights)
    elif framework == "keras":
        net = keras.Sequential([keras.Input((8,)), keras.layers.Dense(8, use_bias=False)])
        net.set_weights([weights])
    elif framework == "tf":
        variable = tf.Variable(weights)
        net = tf.function(lambda x: x @ variable)
    else:
        net = functools.partial(jax.jit(lambda params, x: x @ params["layer"][0]), {"layer": [jnp.asarray(weights)]})
    return net


class Predictor:
    __slots__ = ("net", "unused")

    def __init__(self, net):
        self.net, self.unused = net, torch.nn.Linear(2, 2)

    def _run(self, piece):
        return self.net(piece)

    def predict(self, piece):
        return self._run(piece)

    __call__ = predict


def as_global(net):
    names = {"net": net, "shape": torch.nn.Linear(2, 2), "__name__": __name__}
    exec("def helper(p): return [net(p) for _ in p.shape][0]\ndef model(p): return helper(p)", names)
    return names["model"]


HOLDERS = {
    "itself": identity,
    "closure": lambda net: lambda p: net(p),
    "default": lambda net: lambda p, net=net: net(p),
    "global": as_global,
    "partial": lambda net: functools.partial(lambda nets, p: nets["a"][0](p), {"a": [net]}),
    "method": lambda net: Predictor(net).predict,
    "object": Predictor,
    "namespace": lambda net: functools.partial(lambda own, p: own.net(p), types.SimpleNamespace(net=net)),
    "decorated": lambda net: torch.no_grad()(lambda p: net(p)),
    "sliced": lambda net: fs.sliced(net, fs.ConcatSlicer(4)),
}


@pytest.mark.parametrize(
    ("framework", "holder"), [*itertools.product(["torch", "jax"], HOLDERS), ("keras", "itself"), ("keras", "closure")]
)
def test_other_weights_are_refused_wherever_the_model_is_kept(job, framework, holder):
    x, hold = fs.to_tensor(X, "tf" if framework == "keras" else framework), HOLDERS[holder]
    job.begin(fs.sliced(hold(net_of(framework)), TILES), x)
    job.refuses("other weights", fs.sliced(hold(net_of(framework, 1e-6)), TILES), x)
    tiled = fs.sliced(HOLDERS["closure"](net_of(framework)), TILES)
    close(job.resume(tiled, x), tiled(x))


@pytest.mark.parametrize("framework", ["torch", "tf"])
def test_weights_in_an_argument_or_a_finish_count(job, framework):
    def finishing(net):
        return fs.sliced(identity, fs.ConcatSlicer(8)), fs.SlidingSlicer((4, -1), finish=lambda s: net(s))

    x, tiled = fs.to_tensor(X[:, :8], framework), fs.sliced(lambda p, net: net(p), fs.ConcatSlicer(4))
    job.begin(tiled, x, kwargs={"net": net_of(framework)})
    job.refuses("other weights", tiled, x, kwargs={"net": net_of(framework, 1e-6)})
    shutil.rmtree(job.out.parent)
    job.begin(fs.sliced(*finishing(net_of(framework))), x)
    job.refuses("other weights", fs.sliced(*finishing(net_of(framework, 1e-6))), x)


def test_state_that_the_model_keeps_is_not_a_weight(job):
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = torch.nn.LazyLinear(8)
            self.gain = torch.nn.Parameter(torch.ones(1))
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            return self.inner(x) * self.gain

    job.begin(tiled := fs.sliced(Counting().eval(), TILES), X)
    close(job.resume(tiled, X), tiled(X))


def test_rounding_does_not_stop_a_resume(job):
    net, x = net_of("torch"), np.pad(X[16:], ((16, 0), (0, 0)))
    job.begin(fs.sliced(net, TILES), x)
    net.double()

    def elsewhere(p):
        exact = net(torch.from_numpy(p).double()).numpy()
        return (exact * (1 + 3e-4) + 1e-7).astype("float32")

    close(job.resume(fs.sliced(elsewhere, TILES, slices_per_call=3, workers=2), x), fs.sliced(net, TILES)(x), 1e-3)


@pytest.mark.parametrize("share", [0.5, 0.002])
def test_a_few_flipped_labels_do_not_stop_a_resume(job, share):
    def flipping(piece):
        labels = piece > level
        labels.flat[:2] ^= True
        return labels

    level, tiles = np.quantile(x := noise(128, 128), 1 - share), fs.SlidingSlicer((16, 16))
    job.begin(fs.sliced(lambda piece: piece > level, tiles), x)
    assert (job.resume(fs.sliced(flipping, tiles), x) != (x > level)).sum() <= 2 * 64


@pytest.mark.parametrize(
    "chance",
    [
        lambda p, rng: p + 0.1 * rng.standard_normal(p.shape, "float32"),
        lambda p, rng: p * np.float32(rng.uniform(0.9, 1.1)),
        lambda p, rng: p * (rng.random(p.shape) > 0.3),
    ],
)
def test_a_random_model_resumes_and_another_does_not(job, chance):
    rng = np.random.default_rng(0)
    job.begin(tiled := fs.sliced(lambda p: chance(p, rng), TILES), X)
    job.refuses("come out differently", fs.sliced(lambda p: 9 + chance(p, rng), TILES), X)
    for _ in range(5):
        assert np.corrcoef(job.resume(tiled, X).ravel(), X.ravel())[0, 1] > 0.8


def test_a_model_with_dropout_resumes_only_with_its_weights(job):
    def dropping(net):
        return fs.sliced(lambda p: torch.nn.functional.dropout(net(p), 0.5), TILES)

    torch.manual_seed(0)
    job.begin(dropping(net_of("torch")), x := torch.from_numpy(X))
    job.refuses("other weights", dropping(net_of("torch", 0.01)), x)
    result, expected = job.resume(dropping(net_of("torch")), x), fs.sliced(net_of("torch"), TILES)(X)
    close(result[result != 0], 2 * expected[result != 0])


def test_the_check_leaves_the_random_generators_as_they_were(tmp_path):
    def draws_after(**flags):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        with contextlib.suppress(fs.SlicingError):
            tiled.store(flags.pop("out"), X, **flags)
        return random.random(), np.random.rand(), torch.rand(1).item()

    tiled = fs.sliced(lambda p: p + random.random() + np.random.rand() + torch.rand(1).item(), TILES)
    tiled.store(tmp_path / "out.npy", X)
    only_the_first_call = draws_after(out=np.empty(3))
    assert draws_after(out=tmp_path / "out.npy", resume=True) == only_the_first_call


@pytest.mark.parametrize("box", [np.s_[3:5, 41:44], np.s_[8:16, 32:40]])
@pytest.mark.parametrize(("then", "now"), [(0.5, 0.7), (0.7, 0.5)])
def test_another_threshold_is_seen_in_a_small_spot(job, box, then, now):
    def above(level):
        return fs.sliced(abs, fs.SlidingSlicer((8, 8), finish=lambda s: s > level))

    x = np.zeros((128, 48))
    x[box] = 0.6
    job.begin(above(then), x)
    job.refuses("come out differently", above(now), x)


def test_another_skip_is_seen(job):
    x = abs(X)
    x[8:16, 8:16] = 0
    job.begin(fs.sliced(np.exp, fs.SlidingSlicer((8, 8), skip=lambda p: not p.any())), x)
    job.refuses("come out differently", fs.sliced(np.exp, fs.SlidingSlicer((8, 8), skip=lambda p: False)), x)


def test_a_change_in_one_output_leaves_all_of_them_alone(tmp_path):
    outs = {"a": tmp_path / "a.zarr", "b": tmp_path / "b.npy"}
    with pytest.raises(ZeroDivisionError):
        fs.sliced(lambda p: {"a": p, "b": -p / int(p[0] < 30)} if p[0] < 30 else 1 / 0, fs.ConcatSlicer(2)).store(
            outs, x := np.arange(40.0)
        )
    with (tmp_path / "a.zarr.partial" / "journal").open("a") as journal:
        journal.write("cut sho")
    before = contents(tmp_path)
    with pytest.raises(fs.SlicingError, match="b.npy.*come out differently"):
        fs.sliced(lambda p: {"a": p, "b": p}, fs.ConcatSlicer(2)).store(outs, x, resume=True)
    assert contents(tmp_path) == before
    same(fs.sliced(lambda p: {"a": p, "b": -p}, fs.ConcatSlicer(2)).store(outs, x, resume=True)["a"][...], x)


@pytest.mark.parametrize("fill", [-1, np.nan, {0: -np.inf}])
def test_another_fill_is_refused(job, fill):
    def tiled(fill):
        return fs.sliced(np.negative, fs.SlidingSlicer((8, 8), 9, fill=fill))

    job.begin(tiled(fill), X)
    job.refuses("give SlidingSlicer fill=", tiled(None), X)
    job.refuses("fill was .* and is 5", tiled(5), X)
    same(job.resume(tiled(fill), X), tiled(fill)(X))


def test_naming_a_default_changes_nothing(job):
    job.begin(fs.sliced(np.negative, fs.SlidingSlicer((8, 8), 4)), X)
    close(job.resume(fs.sliced(np.negative, fs.SlidingSlicer((8, 8), 4, "cover", unslice_mode="avg", fill=0)), X), -X)


@pytest.mark.parametrize("name", ["out.npy", "whole.npy", "whole.zarr"])
def test_the_third_journal_format_still_resumes(tmp_path, name):
    def scaled(slope):
        net = torch.nn.PReLU(init=slope).double()
        return Recorder(lambda p, gain, name: net(torch.from_numpy(p)).numpy() * gain[0])

    shutil.copytree(DATA / "store_v3", tmp_path, dirs_exist_ok=True)
    job, x, pairs = Job(tmp_path / name, name != "out.npy"), np.arange(-10.0, 10), fs.SlidingSlicer((2,))
    kwargs, tiled = {"gain": np.array([2.0]), "name": "a"}, fs.sliced(model := scaled(0.25), pairs)
    job.refuses("other weights", fs.sliced(scaled(0.2501), pairs), x, kwargs=kwargs)
    job.refuses("holds other values", tiled, edited(x, 5), kwargs=kwargs)
    job.refuses("input 'name'", tiled, x, kwargs={**kwargs, "name": "b"})
    model.calls.clear()
    same(job.resume(tiled, x, kwargs=kwargs), np.where(x < 0, x / 2, x * 2))
    assert len(model.calls) <= 3 + 4 * (name == "out.npy")  # The fixture has six of the ten blocks.


@pytest.fixture
def old_job(tmp_path):
    """Version 2 jobs over np.arange(20), from when integers were averaged and `fill` was `pad_val` by default."""
    shutil.copytree(DATA / "store_v2_defaults", tmp_path, dirs_exist_ok=True)
    return lambda name: Job(tmp_path / f"{name}.npy", name == "whole")


@pytest.mark.parametrize(
    ("name", "arguments", "step"),
    [
        ("labels", {"window_size": (4,), "strides": 2}, {"unslice_mode": "avg"}),
        (
            "labels_finished_late",
            {"window_size": (4,), "strides": 2, "finish": lambda s: s > 1.5},
            {"unslice_mode": "avg"},
        ),
        ("labels_apart", {"window_size": (2,)}, {"unslice_mode": "avg"}),
        ("skipped", {"window_size": (2,), "pad_val": 7, "skip": lambda p: p[0] % 6 == 4}, {"fill": 7}),
        ("gaps", {"window_size": (2,), "strides": 3, "pad_val": 7}, {"fill": 7}),
    ],
)
def test_an_old_job_whose_default_has_changed_is_told_how_to_go_on(old_job, name, arguments, step):
    model, x = (np.negative, np.arange(20.0)) if "fill" in step else (lambda p: p // 4, np.arange(20))
    [(argument, value)] = step.items()
    old_job(name).refuses(
        f"give SlidingSlicer {argument}={value!r}", fs.sliced(model, fs.SlidingSlicer(**arguments)), x
    )
    tiled = fs.sliced(model, fs.SlidingSlicer(**arguments, **step))
    same(old_job(name).resume(tiled, x), tiled(x))


def test_an_old_job_of_integers_as_floats_goes_on_with_the_old_mode(old_job):
    tiled = fs.sliced(lambda p: p // 4, fs.SlidingSlicer((2,), unslice_mode={0: "avg"}))
    same(old_job("labels_apart").resume(tiled, np.arange(20)), np.arange(20.0) // 4)


def test_an_old_job_whose_result_is_unchanged_goes_on(old_job):
    x, padded = np.arange(20.0), fs.SlidingSlicer((3,), pad_mode="constant", pad_val=7)
    same(old_job("padded").resume(fs.sliced(np.negative, padded), x), -x)
    pairs = fs.SlidingSlicer((2,))
    old_job("whole").refuses("holds other values", fs.sliced(np.negative, pairs), x + 1)
    old_job("whole").refuses("come out differently", fs.sliced(np.square, pairs), x)
    same(old_job("whole").resume(fs.sliced(np.negative, pairs), x), -x)


def test_a_checksum_goes_by_the_values_alone():
    x = noise(9, 70, 130)
    assert checksum(x[:, ::2]) == checksum(np.asfortranarray(x[:, ::2], ">f4")) == checksum(x[:, ::2].copy())
    assert checksum(x[4:], checksum(x[:4])) == checksum(x) != checksum(x[::-1])
