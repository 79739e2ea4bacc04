"""FlipSlicer's quarter turns, and the padding of pad_mode="spread"."""

import numpy as np
import pytest

import fe_slicing as fs
from tests.support import Recorder, close, every_backend, noise, run, same


def uneven(x):
    return x.cumsum(-1) + 2 * x.cumsum(-2)


def eight_views(fn, x):
    views = [(turn, step) for turn in range(4) for step in (1, -1)]
    results = (
        np.rot90(fn(np.rot90(x[..., ::step], turn, (-2, -1))), -turn, (-2, -1))[..., ::step] for turn, step in views
    )
    return sum(results) / 8


@every_backend
@pytest.mark.parametrize("slices_per_call", [1, 3])
@pytest.mark.parametrize("axes", [(1, 2), (-1, -2)])
def test_two_axes_give_the_eight_views_of_a_plane(backend, axes, slices_per_call):
    x = noise(2, 5, 7)
    close(
        run(uneven, fs.FlipSlicer(axes, turns=True), x, backend, slices_per_call=slices_per_call),
        eight_views(uneven, x),
    )


def test_the_last_two_of_three_axes_turn():
    x, model = noise(3, 4, 5), Recorder()
    close(fs.sliced(model, fs.FlipSlicer((0, 1, 2), turns=True))(x), x)
    assert model.shapes == [(3, 4, 5)] * 8 + [(3, 5, 4)] * 8
    assert len({call.tobytes() for call in model.calls}) == 16


@pytest.mark.parametrize("scale", [1, 2])
def test_turns_inside_windows_in_every_sink(scale, tmp_path):
    def model(x):
        return uneven(x).repeat(scale, 1).repeat(scale, 2)

    x, windows = noise(2, 21, 17), fs.SlidingSlicer((-1, 8, 6), overlap=0.5, scale=scale)
    tiled = fs.sliced(model, fs.NestedSlicer(windows, fs.FlipSlicer((1, 2), turns=True)))
    expected = fs.sliced(lambda piece: eight_views(model, piece), windows)(x)
    close(tiled(x), expected)
    close(tiled.store(tmp_path / "out.npy", x), expected)
    close(tiled.lazy(x)[:, 9:], expected[:, 9:])


def test_a_config_keeps_the_turns():
    slicer = fs.FlipSlicer((0, 1), turns=True)
    assert len(fs.sliced(abs, fs.from_config(slicer.get_config())).plan(noise(2, 2))) == 8


TURNS = fs.FlipSlicer((0, 1), turns=True)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fs.FlipSlicer(0, turns=True), "need a plane"),
        (lambda: fs.sliced(abs, fs.NestedSlicer(TURNS, fs.SlidingSlicer((2, 2))))(noise(4, 4)), "turns innermost"),
        (lambda: fs.sliced(abs, [TURNS, fs.PointUnslicer(format="xy")])(noise(4, 4)), "not quarter turns"),
        (lambda: fs.sliced(abs, TURNS, origin="at")(noise(4, 4)), "not quarter turns"),
    ],
)
def test_what_cannot_follow_a_turn_is_refused(make, message):
    with pytest.raises(fs.SlicingError, match=message):
        make()


@every_backend
@pytest.mark.parametrize("slices_per_call", [1, 2])
@pytest.mark.parametrize("rule", ["avg", "gaussian", "crop", "first", "max", "vote"])
@pytest.mark.parametrize("length", [3, 4, 7])
def test_spread_pads_a_short_axis_on_both_sides(backend, length, rule, slices_per_call):
    x, before = noise(1, length, 19), (8 - length) // 2
    slicer = fs.SlidingSlicer((-1, 8, 6), overlap=0.5, pad_mode="spread", pad_val=2, unslice_mode=rule)
    padded = np.pad(x, [(0, 0), (before, 8 - length - before), (0, 0)], constant_values=2)
    expected = fs.sliced(uneven, slicer)(padded)[:, before : before + length]
    close(run(uneven, slicer, x, backend, slices_per_call=slices_per_call), expected)


def test_centred_windows_with_a_scale_a_mask_and_store(tmp_path):
    x, model = noise(2, 30), Recorder(lambda piece: piece[::2, ::2])
    slicer = fs.SlidingSlicer((8, 6), 4, "spread", scale=0.5)
    tiled = fs.sliced(model, fs.MaskedSlicer(slicer, np.ones((1, 1))))
    close(tiled(x), x[::2, ::2])
    assert np.flatnonzero(model.calls[0].any(1)).tolist() == [2, 3]
    assert tiled.plan(x).piece(0).origin == (-2, 0)
    close(tiled.store(tmp_path / "out.zarr", x)[...], x[::2, ::2])


def test_an_old_config_still_pads_at_the_end():
    config = {**fs.SlidingSlicer((6,), pad_mode="spread").get_config(), "version": 1}
    fs.sliced(model := Recorder(), fs.from_config(config))(np.ones(2))
    same(model.calls[0], np.array([1.0, 1, 0, 0, 0, 0]))
