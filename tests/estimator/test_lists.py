"""Datasets whose items are lists of samples, and samples whose values are lists."""

import numpy as np
import pytest
import torch

import fe_slicing as fs
from fe_slicing.estimator._sharing import Share
from tests.estimator.test_data import drawn
from tests.estimator.test_pipeline import values

GROUPS = [[1, 2, 3], [4], [5, 6]]


def lists(groups=GROUPS):
    return [[{"x": x} for x in group] for group in groups]


@pytest.mark.parametrize("workers", [0, 1])
def test_each_list_is_a_batch_and_ops_see_each_sample(workers):
    data = lists()
    pipeline = fs.Pipeline(data, ops=fs.LambdaOp(lambda x: 10 * int(x), "x", "x"), num_process=workers)
    assert values(fs.Network([]).transform(pipeline, "train")) == [[10, 20, 30], [40], [50, 60]]
    assert data == lists()


def test_shuffling_keeps_each_list_together():
    groups = [[n, -n] for n in range(20)]
    batches = values(fs.Pipeline(lists(groups)).get_results(num_steps=99, shuffle=True))
    assert sorted(batches) == groups != batches


def test_an_epoch_has_a_step_for_each_list_and_weighs_it_by_its_samples():
    estimator = fs.Estimator(fs.Pipeline(lists(), lists()), fs.Network([]), 1, monitor_names="x", log_steps=None)
    assert estimator.fit("run").history["eval"]["x"] == {3: 21 / 6}


def test_dice_knows_that_a_list_has_a_batch_axis():
    samples = [{"y": np.array([[1], [1]]), "p": np.array(p)} for p in ([[1.0], [1.0]], [[1.0], [0.0]])]
    estimator = fs.Estimator(
        fs.Pipeline(test_data=[samples]), fs.Network([]), 1, traces=fs.Dice("y", "p"), log_steps=None
    )
    assert estimator.test("run").history["test"]["Dice"][0] == pytest.approx((1 + 2 / 3) / 2)


def test_batch_size_must_serve_another_dataset_or_repeat_the_length():
    singles = fs.NumpyDataset({"x": np.arange(3)})
    for size in (2, {"eval": 2}):
        pipeline = fs.Pipeline(lists(), singles, batch_size=size)
        assert values(pipeline.get_results(num_steps=9)) == GROUPS
        assert values(pipeline.get_results("eval", num_steps=9)) == [[0, 1], [2]]
    assert values(fs.Pipeline(lists(), batch_size=3).get_results(num_steps=9)) == GROUPS
    for unused in (
        fs.Pipeline(lists(), batch_size=2),
        fs.Pipeline(lists(), singles, batch_size={"train": 2, "eval": 2}),
    ):
        with pytest.raises(fs.SlicingError, match="batch_size would have no effect"):
            unused.get_results()


@pytest.mark.parametrize(
    ("is_joint", "expected"), [(True, [[[1, 2], [4], [5]], [[3], None, [6]]]), (False, [[[1, 2, 3], [5, 6]], [[4]]])]
)
def test_ranks_divide_each_list_in_training_and_take_turns_otherwise(is_joint, expected):
    pipeline = fs.Pipeline(lists())
    for rank, own in enumerate(expected):
        share = Share(rank, 2, is_joint)
        assert [one and one["x"].tolist() for one in pipeline._batches("train", 1, "", share=share)] == own
        assert pipeline._length("train", 1, "", share=share) == len(own)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([[{"x": 1}], {"x": 2}], "item 1 is not: it is a dict"),
        ([[{"x": 1}], []], "an empty list"),
        ([{"x": 2}, [{"x": 1}]], "whose items are all lists"),
        ([[{"x": np.ones(1)}, {"x": np.ones(2)}]], "Each list of samples is one batch"),
    ],
)
def test_bad_lists(data, message):
    with pytest.raises((fs.SlicingError, TypeError), match=message):
        fs.Pipeline(data).get_results(num_steps=9)


class Noise:
    def __init__(self, as_lists):
        self.rng, self.as_lists = np.random.default_rng(0), as_lists

    def __len__(self):
        return 2

    def __getitem__(self, index):
        sample = {"x": self.rng.random() + np.random.rand() + float(torch.rand(()))}
        return [sample, sample] if self.as_lists else sample


def test_looking_for_lists_uses_up_no_random_number():
    pipeline, firsts = fs.Pipeline(Noise(False)), []
    for read in (pipeline.get_results, lambda: Noise(False)[0]):
        np.random.seed(0)
        torch.manual_seed(0)
        firsts.append(read()["x"])
    assert firsts[0] == firsts[1]


def test_random_lists_resume_exactly(tmp_path):
    def run(epochs, traces=()):
        torch.manual_seed(0)
        return drawn(Noise(True), epochs, traces)

    run(1, [fs.RestoreWizard(tmp_path)])
    assert run(2, [fs.RestoreWizard(tmp_path)]) == run(2)


@pytest.mark.parametrize(("groups", "factor"), [([[1, 2, 3], [4], [5, 9]], 2), ([[1, 2], [4], [5, 6]], 2), (GROUPS, 3)])
def test_a_resume_on_other_lists_is_refused(groups, factor, tmp_path):
    def run(epochs, groups, factor):
        op = fs.LambdaOp(lambda x: factor * x, "x", "x")
        drawn(lists(groups), epochs, [fs.RestoreWizard(tmp_path)], ops=op)

    run(1, GROUPS, 2)
    run(2, GROUPS, 2)
    with pytest.raises(fs.SlicingError, match="data differs"):
        run(3, groups, factor)


def test_an_op_gets_its_own_copy_of_a_value_that_is_a_list():
    data = fs.NumpyDataset({"ids": [[1], [2, 3]], "pair": [[np.ones(1), np.ones(2)]] * 2})

    def pad(ids):
        ids.extend([0] * (3 - len(ids)))
        return ids

    batch = fs.Pipeline(data, batch_size=2, ops=fs.LambdaOp(pad, "ids", "ids")).get_results()
    assert batch["ids"].tolist() == [[1, 0, 0], [2, 3, 0]]
    assert [part.shape for part in batch["pair"]] == [(2, 1), (2, 2)]
    assert data["ids"] == [[1], [2, 3]]


@pytest.mark.parametrize("workers", [0, 1])
def test_lists_are_found_at_the_first_batch_when_there_is_a_batch_size(workers):
    lists = [[{"x": 2 * n}, {"x": 2 * n + 1}] for n in range(3)]
    pipeline = fs.Pipeline(lists, batch_size=2, num_process=workers)
    assert [one["x"].tolist() for one in pipeline._batches("train", 1, "")] == [[0, 1], [2, 3], [4, 5]]
