import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

TUTORIALS = Path(__file__).parents[1] / "tutorial"
STRICT = "import warnings, fe_slicing; warnings.simplefilter('error', fe_slicing.SlicingWarning)"


@pytest.fixture
def run(tmp_path):
    def run(number, as_notebook=False):
        [script] = TUTORIALS.glob(f"{number:02}_*.py")
        # As in a notebook, code given with -c has no file that a worker process could import.
        code = (
            script.read_text() if as_notebook else f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')"
        )
        source = ["-c", f"{STRICT}\n{code}"]
        done = subprocess.run([sys.executable, *source], cwd=tmp_path, capture_output=True, text=True, timeout=380)
        assert done.returncode == 0, done.stderr
        assert "SlicingWarning" not in done.stderr  # A process that it starts has no such filter.
        return done.stdout

    return run


def numbers(pattern, printed):
    found = re.findall(pattern.replace("#", r"(\d[\d.e+-]*)"), printed)
    assert found, f"{pattern!r} is not in:\n{printed}"
    return np.array(found, float).squeeze()


def is_drawn(path):
    with Image.open(path) as picture:
        return np.asarray(picture.convert("L")).std() > 10


def test_the_readme_lists_every_tutorial():
    listed = re.findall(r"\]\((\w+\.py)\)", (TUTORIALS / "README.md").read_text())
    assert listed == sorted(script.name for script in TUTORIALS.glob("*.py"))


def test_quickstart(run, tmp_path):
    printed = run(1)
    assert "(400, 600, 3) in, (400, 600, 1) out" in printed
    ran, planned = numbers("ran on # of # pieces", printed)
    assert 0 < ran < planned
    assert re.search("Refused: .*scale", printed)
    assert "the same as halving it whole: True" in printed
    assert is_drawn(tmp_path / "out/01_edges.png") and is_drawn(tmp_path / "out/01_plan.png")


def test_volume_through_2d_model(run):
    printed = run(2)
    raw, *one_view, three_views = numbers("Dice #", printed)
    assert one_view == pytest.approx([one_view[0]] * 3, abs=0.01)
    assert raw < 0.5 < 0.85 < one_view[0] < three_views
    assert numbers("differ by at most #", printed) < 1e-4


def test_exact_tiling(run, tmp_path):
    printed = run(3)
    butted, average, gaussian, halo, masked = numbers("largest error #", printed)
    assert butted > average > gaussian > 1e-5 > max(halo, masked)
    assert "Measured: halo 8, align 2" in printed and "Masked: 11 pieces" in printed
    assert "cannot be tiled exactly" in printed
    assert is_drawn(tmp_path / "out/03_errors.png") and is_drawn(tmp_path / "out/03_plan.png")


@pytest.mark.models
def test_pretrained_models(run, tmp_path):
    printed = run(4)
    assert "(1000, 5, 8)" in printed
    probability, row = numbers("disk brake: probability # in the window at row #", printed)
    assert probability > 0.9 and row > 200  # The wheels are at the bottom of the photograph.
    assert is_drawn(tmp_path / "out/04_heat_map.png")
    assert numbers("The text has # tokens", printed) == numbers("Labelled # tokens", printed) > 900
    assert "the labels of one plain call: True" in printed
    for late_name in ("PER: .*Katherine Johnson", "ORG: .*Bell Labs", "LOC: .*Stockholm"):
        assert re.search(late_name, printed)


def test_micro_batches(run):
    printed = run(5)
    once_a_batch, once_a_piece = numbers("whole-batch step by #", printed)
    assert once_a_batch < 1e-6 < 1e-3 < once_a_piece
    assert numbers("accuracy #", printed)[-1] > 0.9
    assert numbers("more than # rows", printed) == 32


@pytest.mark.parametrize("as_notebook", [False, True])
def test_volume_on_disk(run, tmp_path, as_notebook):
    printed = run(6, as_notebook)
    assert "Killed by SIGKILL" in printed
    assert re.findall(r"'(blurred.*?)'", printed) == ["blurred.zarr.partial", "blurred.zarr"]
    ran, planned = numbers("ran # of # pieces", printed)
    assert 0 < ran < 0.75 * planned
    assert "Equal to blurring it whole: True" in printed
    assert "On 2 workers, equal to blurring it whole: True" in printed
    assert list(tmp_path.iterdir()) == []


def test_your_own_slicer(run):
    printed = run(7)
    assert re.findall("match the dilated filter: (.*)", printed) == ["True", "True"]
    assert re.findall(r"(\w+) passes", printed) == ["Deal", "StreamingDeal"]
    assert re.search("Caught: Misdeal .*round trip", printed)


def test_sparse_and_ragged(run):
    printed = run(8)
    assert "correct: True" in printed
    assert "Dense at once: 8 MB of 800 MB" in printed
    assert printed.count("[[3, 4, 8], [1], [], [5, 14, 16, 22], [5, 8]]") == 2
    assert printed.count("RaggedTensor, csr_array, None") == 3
    assert "Padded: [[3, 1, 4], [1, -1, -1], [-1, -1, -1]]" in printed
    assert re.search("Refused: .*pad_value", printed)


@pytest.mark.models
def test_boxes(run, tmp_path):
    printed = run(9)
    hung, shifted, merged = (numbers(r"', #\)", line) for line in printed.splitlines())
    assert merged.tolist() == hung.tolist() and shifted.sum() > 1.5 * hung.sum()
    assert is_drawn(tmp_path / "out/09_boxes.png")


def test_counting_instances(run, tmp_path):
    printed = run(10)
    whole, small_halo, *_, large_halo = numbers(": # objects", printed)
    assert whole == large_halo == 24 != small_halo
    assert numbers("together: # ids", printed) < 24
    assert "Equal to labelling it whole: True" in printed
    assert is_drawn(tmp_path / "out/10_instances.png")


def test_training_on_patches(run, tmp_path):
    printed = run(11)
    assert numbers("fills at most #%", printed) < 1
    assert numbers("Held-out Dice of the object: #", printed) > 0.8
    assert (tmp_path / "out/net_best_Dice_object.pt").is_file()
    train, held_out = (EventAccumulator(str(tmp_path / "out/11_logs" / mode)).Reload() for mode in ("train", "eval"))
    scores = [event.value for event in held_out.Scalars("Dice_object")]
    assert scores == pytest.approx(numbers("eval: .*; Dice_object: #", printed), abs=1e-5)
    rates = [event.value for event in train.Scalars("net_lr")]
    assert rates[0] < rates[1] > rates[len(rates) // 2] > rates[-1] == pytest.approx(1e-6)
