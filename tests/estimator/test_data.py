"""Splits, single samples, samplers, and the generators that data holds."""

import random

import monai
import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

import fe_slicing as fs
from tests.support import Lazy, same


def ids(dataset):
    return [int(dataset[index]["id"]) for index in range(len(dataset))]


def numbered(count=100):
    return fs.NumpyDataset(
        {"id": np.arange(count), "name": [f"n{n}" for n in range(count)], "kind": np.arange(count) % 10 // 7}
    )


def test_a_split_takes_shares_counts_and_indices_out():
    data = numbered()
    parts = data.split(0.07, 0.101, 5, [3, -1], seed=0)
    assert [len(part) for part in (*parts, data)] == [7, 11, 5, 2, 75]
    assert (ids(parts[3]), parts[3][-1]["name"]) == ([3, 99], "n99")
    assert sorted(n for part in (*parts, data) for n in ids(part)) == list(range(100))
    assert ids(data) == sorted(ids(data))
    assert ids(data)[:2] == ids(data.split(range(2)))
    assert "shape (73,)" in repr(data)


def test_a_split_follows_its_seed_or_numpys():
    def drawn(seed, global_seed):
        np.random.seed(global_seed)
        return ids(numbered().split(0.2, seed=seed))

    assert drawn(1, 0) == drawn(1, 1) != drawn(2, 0)
    assert drawn(None, 0) == drawn(None, 0) != drawn(None, 1)


@pytest.mark.parametrize("seed", range(3))
def test_a_stratified_split_keeps_the_proportions(seed):
    parts = [*(data := numbered()).split(0.2, 10, seed=seed, stratify="kind"), data]
    assert [sum(n % 10 >= 7 for n in ids(part)) for part in parts] == [6, 3, 21]


def test_a_split_reads_nothing_and_keeps_the_class():
    class Own(fs.NumpyDataset):
        pass

    part = Own({"x": (lazy := Lazy(np.ones((10, 4))))}).split(0.5)
    assert (type(part), lazy.reads) == (Own, [])
    assert part[0]["x"].shape == (4,)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((), {}, "needs a share"),
        ((0.6, 0.5), {}, "110 of 100"),
        ((0.2, 42), {}, "write seed=42"),
        ((range(10**15),), {}, "only of the 100"),
        (([10**30],), {}, "only of the 100"),
        ((1.0,), {}, "between 0 and 1"),
        ((0,), {}, "at least 1"),
        (([1, 2], [2]), {}, "given twice"),
        (([100],), {}, "only of the 100"),
        (([1],), {"stratify": "kind"}, "nothing to draw"),
        ((0.5,), {"stratify": "name"}, "no proportions to keep"),
        ((0.5,), {"stratify": "label"}, "the keys are"),
    ],
)
def test_a_bad_split_takes_nothing(arguments, options, message):
    with pytest.raises(fs.SlicingError, match=message):
        (data := numbered()).split(*arguments, **options)
    assert len(data) == 100


def test_transform_makes_a_batch_of_one():
    def doubled(x):
        x *= 2
        return x

    pipeline, sample = (
        fs.Pipeline(ops=[fs.LambdaOp(doubled, "x", "x", "!train"), fs.Delete("y", "infer")]),
        {"x": np.ones(3), "y": 1},
    )
    same(pipeline.transform(sample, "infer")["x"], np.full((1, 3), 2.0))
    assert (list(pipeline.transform(sample, "infer")), pipeline.transform(sample, "train")["y"].tolist()) == (
        ["x"],
        [1],
    )
    same(sample["x"], np.ones(3))


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"x": np.full(length, length)} for length in (1, 2, 6))


@pytest.mark.parametrize(("data", "workers"), [(list(Stream()), 0), (list(Stream()), 1), (Stream(), 0)])
def test_without_batch_size_samples_come_as_they_are_and_count_once(data, workers):
    pipeline = fs.Pipeline(data, data, ops=fs.LambdaOp(np.negative, "x", "x"), num_process=workers)
    assert [sample["x"].shape for sample in pipeline.get_results(num_steps=9)] == [(1,), (2,), (6,)]
    history = fs.Estimator(pipeline, fs.Network([]), 1, monitor_names="x", log_steps=None).fit("run").history
    assert history["eval"]["x"] == {3: -3}


def scoring(part, batch_size=None, slicers=None, shape=(1, 4, 4, 4)):
    data = [{"x": np.ones(shape, "float32"), "y": np.ones(shape, "float32")}]
    ops = [
        fs.ModelOp(fs.build(lambda: torch.nn.Conv3d(1, 1, 1), "sgd"), "x", "p"),
        fs.LambdaOp(torch.sigmoid, "p", "p"),
    ]
    traces, losses = ([part], []) if isinstance(part, fs.Trace) else ([], [part])
    pipeline, network = fs.Pipeline(test_data=data, batch_size=batch_size), fs.Network([*ops, *losses], slicers=slicers)
    return fs.Estimator(pipeline, network, 1, traces=traces, log_steps=None, monitor_names=part.outputs).test("run")


@pytest.mark.parametrize("kind", [fs.CrossEntropy, fs.DiceLoss, fs.Dice, fs.Accuracy])
def test_scoring_a_sample_as_if_it_were_a_batch_is_refused(kind):
    def part(**options):
        if issubclass(kind, fs.Trace):
            return kind("y", "p", output_name="score", **options)
        return kind(("p", "y"), "score", **options)

    with pytest.raises(fs.SlicingError, match="Give it batch_size=1"):
        scoring(part())
    assert "score" in scoring(part(), 1).history["test"]
    assert "score" in scoring(part(channel_axis=1), shape=(2, 1, 4, 4, 4)).history["test"]


@pytest.mark.parametrize("warmup", [False, True])
def test_a_one_hot_label_is_not_taken_for_a_batch_but_a_row_of_labels_is(warmup):
    def fit(x, y):
        model = fs.build(lambda: torch.nn.Linear(3, 3), "sgd")
        loss = fs.CrossEntropy(("p", "y"), "ce", from_logits=True)
        network = fs.Network([fs.ModelOp(model, "x", "p"), loss, fs.UpdateOp(model, "ce")])
        estimator = fs.Estimator(fs.Pipeline([{"x": x, "y": y}]), network, 1, log_steps=None)
        estimator.fit(warmup=warmup)
        return estimator.system.global_step

    with pytest.raises(fs.SlicingError, match="Give it batch_size=1"):
        fit(np.ones(3), np.eye(3)[0])
    assert fit(np.ones((5, 3)), np.arange(5) % 3) == 1


def test_a_window_that_counts_on_a_batch_axis_is_told_of_batch_size():
    slicers = [fs.PatchSlicer((1, -1, 2, 2, 2), 1, ("x", "y")), fs.MeanUnslicer("mse")]
    with pytest.raises(fs.SlicingError, match="the Pipeline has no batch_size"):
        scoring(fs.MeanSquaredError(("p", "y"), "mse"), slicers=slicers)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fs.Pipeline(list(Stream()), batch_size=2).get_results(), "another. Give the Pipeline batch_size=1"),
        (lambda: fs.Pipeline(Stream(), batch_size=2).get_results(), "another. Give the Pipeline batch_size=1"),
        (lambda: fs.Pipeline(DataLoader([[{"x": 1}]])).get_results(), "Pass such a dataset itself"),
    ],
)
def test_errors_name_a_remedy_that_a_pipeline_has(call, message):
    with pytest.raises((fs.SlicingError, TypeError), match=message):
        call()


class Draws(fs.Trace):
    def __init__(self):
        super().__init__("x")
        self.draws = []

    def on_batch_end(self, data):
        self.draws += fs.to_number(data["x"]).ravel().tolist()


def drawn(data, epochs=2, traces=(), **options):
    np.random.seed(0)
    fs.Estimator(
        fs.Pipeline(data, **options), fs.Network([]), epochs, traces=[seen := Draws(), *traces], log_steps=None
    ).fit()
    return seen.draws


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_sampler_is_told_the_epoch(is_nested):
    data = fs.NumpyDataset({"x": np.arange(20)})
    sampler = DistributedSampler(data, 1, 0)
    draws = drawn(
        DataLoader(data, batch_sampler=BatchSampler(sampler, 5, False))
        if is_nested
        else DataLoader(data, 5, sampler=sampler)
    )
    assert (sampler.epoch, draws[20:]) == (2, list(sampler))
    assert draws[:20] != draws[20:]


class Holding:
    def __init__(self, draw):
        self.parts = {"draws": [draw]}

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return {"x": np.array([float(self.parts["draws"][0]())])}


class Slotted:
    __slots__ = ("rng", "unset")

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self):
        return self.rng.random()


def torchs():
    generator = torch.Generator().manual_seed(0)
    return lambda: torch.rand((), generator=generator)


def monais(is_composed):
    noise = monai.transforms.RandGaussianNoised("x", 1)
    monai.transforms.Randomizable.R.seed(0)
    transform = monai.transforms.Compose([noise]).set_random_state(0) if is_composed else lambda one: noise(one)
    return monai.data.Dataset([{"x": np.zeros(1, "float32")}] * 8, transform)


HOLDERS = {
    "MONAI": lambda: (monais(True), {}),
    "MONAI's shared one": lambda: (monais(False), {}),
    "Generator": lambda: (Holding(np.random.default_rng(0).random), {}),
    "RandomState": lambda: (Holding(np.random.RandomState(0).rand), {}),
    "Random": lambda: (Holding(random.Random(0).random), {}),
    "slots": lambda: (Holding(Slotted()), {}),
    "torch": lambda: (Holding(torchs()), {}),
    "an op": lambda: (
        Holding(int),
        {"ops": fs.LambdaOp(monai.transforms.RandGaussianNoise(1).set_random_state(0), "x", "x")},
    ),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("holder", HOLDERS)
def test_held_generators_never_repeat_and_resume_where_they_were(holder, workers, tmp_path):
    def run(epochs, traces=()):
        data, options = HOLDERS[holder]()
        return drawn(data, epochs, traces, batch_size=2, num_process=workers, **options)

    unbroken = run(2)
    assert len(set(unbroken)) == 16
    run(1, [fs.RestoreWizard(tmp_path)])
    assert run(2, [fs.RestoreWizard(tmp_path)]) == unbroken


def test_generators_that_are_seeded_alike_stay_in_step():
    image, label, other = (np.random.default_rng(seed) for seed in (0, 0, 1))
    assert set(drawn(Holding(lambda: image.random() - label.random()), batch_size=2, num_process=2)) == {0}
    assert 0 not in drawn(Holding(lambda: image.random() - other.random()), batch_size=2, num_process=2)
