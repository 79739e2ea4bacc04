"""Halos whose two sides differ."""

import json

import numpy as np
import pytest
import torch
import xarray as xr
from scipy import ndimage

import fe_slicing as fs
from tests.streams.test_cells import filtered
from tests.support import Recorder, close, every_backend, noise, run

PADS = {"constant": "constant", "mirror": "reflect", "edge": "edge", "wrap": "wrap"}


@every_backend
@pytest.mark.parametrize(("sides", "stride"), [((9, 0), 1), ((0, 9), 1), ((7, 2), 1), ((9, 0), 4), ((1, 6), 2)])
def test_tiles_equal_the_whole_call(sides, stride, backend):
    model, slicer = filtered(*sides, stride), fs.HaloSlicer((-1, 8), (0, sides), align=stride, scale=1 / stride)
    for length in (1, 9, 17, 18, 40, 43):
        close(run(model, slicer, x := noise(2, length), backend), model(x))


@pytest.mark.parametrize("mode", [None, *PADS])
@pytest.mark.parametrize("sides", [(6, 0), (1, 4)])
def test_a_valid_model_loses_each_side_or_gets_it_as_padding(sides, mode, tmp_path):
    model, x = filtered(*sides, valid=True), noise(2, 43)
    function = fs.sliced(model, fs.HaloSlicer((-1, 5), (0, sides), valid=True, pad_mode=mode))
    expected = model(x if mode is None else np.pad(x, [(0, 0), sides], PADS[mode]))
    close(function(x), expected)
    close(np.asarray(function.store(tmp_path / "result.npy", x)), expected)


def test_a_piece_has_no_more_cells_than_it_needs():
    fs.sliced(model := Recorder(), fs.HaloSlicer((4,), ((6, 0),)))(np.arange(20))
    assert [(own[0], own[-1]) for own in model.calls] == [(0, 9), (0, 9), (2, 11), (6, 15), (10, 19)]


def test_names_and_coordinates_follow_a_lopsided_crop():
    x = xr.DataArray(noise(2, 30), dims=["channel", "time"], coords={"time": np.arange(30.0)})
    slicer = fs.HaloSlicer({"time": 8}, {"time": (6, 1)}, valid=True)
    assert slicer.halo == {"time": (6, 1)}
    close(fs.sliced(filtered(6, 1, valid=True), slicer)(x).time.values, np.arange(6.0, 29))


def test_ids_line_up_under_a_lopsided_crop():
    x = ndimage.binary_dilation(noise(30, 60) > 1.8)
    slicers = [fs.HaloSlicer((30, 10), (0, (5, 1)), valid=True), fs.InstanceUnslicer()]
    ids = fs.sliced(lambda piece: ndimage.label(piece[:, 5:-1])[0], slicers)(x)
    assert ((ids > 0) == x[:, 5:-1]).all()


def test_a_config_keeps_the_pair():
    slicer = fs.HaloSlicer((-1, 8, 8), (0, (30, 0), 2))
    assert fs.from_config(json.loads(json.dumps(slicer.get_config()))).halo == slicer.halo == (0, (30, 0), 2)


@pytest.mark.parametrize(
    ("size", "halo", "message"),
    [
        ((8,), (30, 0), r"give halo=\(\(30, 0\),\)"),
        ((8,), ((1, 2, 3),), "a number or a pair"),
        ((8,), ((1, -2),), "halo"),
    ],
)
def test_a_wrong_pair_is_refused(size, halo, message):
    with pytest.raises(fs.SlicingError, match=message):
        fs.HaloSlicer(size, halo)


def test_a_pair_that_could_be_two_axes_is_refused():
    with pytest.raises(fs.SlicingError, match=r"give halo=\(0, \(30, 2\)\)"):
        fs.HaloSlicer((-1, 8), (30, 2))


@pytest.mark.parametrize(
    ("sides", "stride", "found"), [((30, 0), 1, (30, 0)), ((2, 11), 1, (2, 11)), ((30, 0), 4, (32, 0))]
)
def test_for_model_finds_both_sides(sides, stride, found):
    layers = torch.nn.ZeroPad1d(sides), torch.nn.Conv1d(2, 2, sum(sides) + 1, stride), torch.nn.ReLU()
    model, x = torch.nn.Sequential(*layers).eval(), torch.randn(1, 2, 333)
    slicer = fs.HaloSlicer.for_model(model, x, (-1, -1, 64))
    assert slicer.halo == (0, 0, found)
    close(fs.sliced(model, slicer)(x), model(x))


def test_a_config_of_version_1_may_have_a_halo_on_an_axis_that_is_not_cut():
    config = fs.HaloSlicer((-1, 8), (0, 2)).get_config()
    old = json.loads(json.dumps(config).replace("[0, 2]", "[30, 2]")) | {"version": 1}
    assert "30" in str(old)
    assert fs.from_config(old).halo == 2
