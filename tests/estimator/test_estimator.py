import csv
import json
from html.parser import HTMLParser

import numpy as np
import pytest

import fe_slicing as fs
from tests.network.models import linear, sgd, weights_of
from tests.support import close, every_trainer, noise, same

DATA = fs.NumpyDataset({"x": noise(10, 3), "y": noise(10, 2, seed=1)})
CUT = fs.ConcatSlicer(3, slice=("x", "y"), unslice=None)


def estimator_for(model, traces=(), slicers=None, epochs=3, data=DATA, **options):
    ops = [fs.ModelOp(model, "x", "p"), fs.MeanSquaredError(("p", "y"), "mse"), fs.UpdateOp(model, "mse")]
    network = fs.Network(ops, slicers=slicers or [CUT, fs.MeanUnslicer("mse")])
    return fs.Estimator(fs.Pipeline(DATA, data, data, batch_size=4), network, epochs, traces=traces, **options)


class Scripted(fs.Trace):
    """Writes the given scores, one an epoch."""

    def __init__(self, *scores, key="score"):
        super().__init__(outputs=key, mode="eval")
        self.scores = scores

    def on_epoch_end(self, data):
        data.write_with_log(self.outputs[0], self.scores[self.system.epoch_idx - 1])


def test_events_steps_and_summary(capsys):
    events = []

    class Spy(fs.Trace):
        def __getattribute__(self, name):
            if name.startswith("on_"):
                return lambda data: events.append(f"{self.system.mode} {name[3:]}")
            return super().__getattribute__(name)

    model = linear("torch")
    estimator = estimator_for(
        model, [Spy()], epochs=1, train_steps_per_epoch=4, eval_steps_per_epoch=3, log_steps=2, eval_log_steps=[2]
    )
    history = estimator.fit("run").history
    batches = {mode: [f"{mode} batch_begin", f"{mode} batch_end"] for mode in ("train", "eval")}
    train = ["train epoch_begin", *batches["train"] * 4, "train epoch_end"]
    assert events == ["train begin", *train, "eval epoch_begin", *batches["eval"] * 3, "eval epoch_end", "train end"]
    assert list(history["train"]["mse"]) == [1, 2, 4]
    everything = DATA[:]
    close(
        history["eval"]["mse"][4],
        ((fs.to_number(model(fs.to_tensor(everything["x"], "torch"))) - everything["y"]) ** 2).mean(),
    )
    printed = capsys.readouterr().out
    assert "train: step 2; mse: " in printed
    assert "eval: batch 2 of 3" in printed
    assert estimator.test().history["test"]["mse"] == history["eval"]["mse"]


@pytest.mark.parametrize(
    ("options", "message", "where"),
    [
        ({"slicers": [CUT, fs.MeanUnslicer("mse", mode="!test")]}, r"MeanUnslicer\('mse'\)", "'test', epoch 1"),
        ({"slicers": [CUT, fs.EpochScheduler({1: fs.MeanUnslicer("mse"), 3: None})]}, "'mse'", "epoch 3"),
        ({"slicers": [CUT, fs.MeanUnslicer("mse", ds_id="!b")], "data": {"a": DATA, "b": DATA}}, "'mse'", "ds_id 'b'"),
        ({"traces": [fs.Accuracy("y", "p")]}, r"ConcatUnslicer\('p'\)", "'eval'"),
        ({"traces": [fs.Accuracy("label", "y")]}, "Accuracy reads the key 'label'", "'eval'"),
        (
            {"slicers": [fs.RepeatScheduler([CUT, fs.AxisSlicer(2, "x")]), fs.MeanUnslicer("mse")]},
            "no axis 2",
            "epoch 2",
        ),
        ({"traces": [fs.EarlyStopping("typo")]}, "EarlyStopping reads the key 'typo'", ""),
        ({"traces": [fs.EarlyStopping()], "data": None}, "no data", ""),
        ({"monitor_names": "typo"}, "monitor_names has the key 'typo'", ""),
    ],
)
def test_mistakes_surface_before_the_first_step(options, message, where):
    model = linear("torch")
    with pytest.raises(fs.SlicingError, match=message) as caught:
        estimator_for(model, **options).fit()
    assert where in "".join(getattr(caught.value, "__notes__", []))
    same(weights_of(model), weights_of(linear("torch")))


def test_metrics_by_dataset():
    def dataset(labels):
        return fs.NumpyDataset({"y": np.array(labels), "p": np.tile([0.1, 0.9], (len(labels), 1))})

    pipeline = fs.Pipeline(test_data={"a": dataset([1, 1, 0]), "b": dataset([0])}, batch_size=2)
    traces = [fs.Accuracy("y", "p"), fs.Accuracy("y", "p", ds_id="b", output_name="only_b")]
    history = fs.Estimator(pipeline, fs.Network([]), 1, traces=traces).test("run").history["test"]
    found = {key: steps[0] for key, steps in history.items()}
    assert found == {"epoch": 1, "accuracy": 0.5, "accuracy|a": 2 / 3, "accuracy|b": 0, "only_b": 0, "only_b|b": 0}


def test_dice_by_channel_leaves_out_empty_masks():
    truth, prediction = (
        np.array([[[1, 1, 0], [0, 0, 0]], [[1, 0, 0], [0, 1, 0]]]),
        np.array([[[1, 0, 1], [0, 0, 0]], [[1, 0, 0], [1, 0, 0]]]),
    )
    pipeline = fs.Pipeline(test_data=fs.NumpyDataset({"y": truth, "p": prediction}), batch_size=1)
    trace = fs.Dice("y", "p", channel_mapping={0: "liver", 1: "lesion"}, channel_axis=1)
    history = fs.Estimator(pipeline, fs.Network([]), 1, traces=trace).test("run").history["test"]
    assert [history[key][0] for key in ("Dice", "Dice_liver", "Dice_lesion")] == [0.5, 0.75, 0]


def test_early_stopping_runs_behind_the_trace_that_it_watches():
    stop = fs.EarlyStopping("score", min_delta=0.5, patience=2, compare="max")
    estimator = estimator_for(linear("torch"), [stop, Scripted(1, 0, 2, 2.4, float("nan"), 9)], epochs=6)
    estimator.fit()
    assert (estimator.system.epoch_idx, stop.best) == (5, 2)
    frozen = estimator_for(linear("torch", sgd("torch", 0.0)), [fs.EarlyStopping()])
    frozen.fit()
    assert frozen.system.epoch_idx == 2


@every_trainer
def test_the_best_weights_are_kept(backend, tmp_path):
    model, seen = linear(backend, model_name="net"), []

    class Note(fs.Trace):
        def on_epoch_end(self, data):
            seen.append(weights_of(model))

    saver = fs.BestModelSaver(model, tmp_path / "new", "score", "min", load_best_final=True)
    estimator_for(model, [saver, Scripted(3, 1, 2), Note(mode="eval")]).fit()
    same(weights_of(model), seen[1])
    same(weights_of(linear(backend, weights_path=saver.model_path)), seen[1])
    assert [path.name.partition(".")[0] for path in (tmp_path / "new").iterdir()] == ["net_best_score"]


def test_the_csv_keeps_text_as_text_and_earlier_rows(tmp_path):
    path, text = tmp_path / "log.csv", '=SUM(A1),"x"\nü'
    for _ in range(2):
        estimator_for(linear("torch"), [fs.CSVLogger(path), Scripted(text, -1.5, key="@note")], epochs=2).fit()
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row["'@note"] for row in rows] == ["", f"'{text}", "", "-1.5"] * 2
    assert [(row["mode"], row["step"], row["epoch"]) for row in rows[2:4]] == [("train", "6", "2"), ("eval", "6", "2")]
    path.write_text("name,age\n")
    with pytest.raises(fs.SlicingError, match="other than a log"):
        estimator_for(linear("torch"), [fs.CSVLogger(path)]).fit()
    assert path.read_text() == "name,age\n"


def test_traceability(tmp_path):
    markup = "<script>alert(1)</script>"
    traces = [fs.Traceability(tmp_path), Scripted(markup, key=markup)]
    estimator_for(linear("torch", model_name=markup), traces, epochs=1, data={markup: DATA}).fit(markup)
    record = json.loads((tmp_path / "traceability.json").read_text())
    assert [(flow["mode"], flow["pieces"]) for flow in record["flows"]] == [("train", 2), ("eval", 2), ("test", 2)]
    assert fs.from_config(record["parts"]["slicers"][0]["config"]) == CUT
    assert {"numpy", "torch", "fe_slicing"} <= set(record["packages"])
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, attributes: tags.add(tag), texts.append
    parser.feed((tmp_path / "traceability.html").read_text())
    assert tags <= {"html", "meta", "style", "title", "h1", "h2", "h3", "p", "pre", "table", "tr", "th", "td"}
    assert markup in texts
    assert repr(CUT) in texts
