"""PIL images, arrays on a GPU that have no backend, and a plugin's wrapper."""

import io
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from PIL import Image, ImageSequence

import fe_slicing as fs
from tests.support import close, identity, noise, same

TILES = fs.SlidingSlicer((8, 8, ...))


def picture(mode="RGB"):
    return Image.fromarray(noise(20, 30, 3, dtype="uint8") * 2).convert(mode)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "P", "F", "I;16", "1"])
def test_an_image_is_its_array(mode):
    image = picture("L").convert(mode)
    expected = np.asarray(image.convert("L")) > 0 if mode == "1" else np.asarray(image)
    tiled = fs.sliced(lambda x: x * 1, fs.SlidingSlicer((8, 8, ...), unslice_mode="crop"))
    same(tiled(image), expected * 1)
    same(tiled.store(np.empty_like(expected * 1), image), expected * 1)


WHOLE = fs.sliced(identity, fs.ConcatSlicer(2))


@pytest.mark.parametrize("transparency", [None, 0])
def test_a_palette_gives_its_colours(transparency):
    image = picture().quantize(16)
    if transparency is not None:
        image.info["transparency"] = transparency
    same(WHOLE(image), np.asarray(image.convert("RGB" if transparency is None else "RGBA")))
    assert image.mode == "P"


def test_a_grey_palette_gives_one_band():
    image = Image.fromarray(np.uint8([[0, 1]])).convert("P")
    image.putpalette([255] * 3 + [7] * 3)
    assert WHOLE(image).tolist() == [[255, 7]]


def saved(frames, kind, where):
    frames[0].save(where, kind, save_all=True, append_images=frames[1:])
    return Image.open(where)


@pytest.mark.parametrize("is_on_disk", [False, True])
@pytest.mark.parametrize(("kind", "mode"), [("TIFF", "I;16"), ("TIFF", "RGB"), ("PNG", "RGB"), ("GIF", "RGB")])
def test_every_frame_is_read(kind, mode, is_on_disk, tmp_path):
    cells = noise(3, 4, 5, 3, dtype="uint8") if mode == "RGB" else noise(3, 4, 5, dtype="uint16")
    with saved(list(map(Image.fromarray, cells)), kind, tmp_path / "stack" if is_on_disk else io.BytesIO()) as image:
        same(WHOLE(image)[..., :3], cells[..., :3])
        assert image.tell() == 0
        same(np.stack([WHOLE(frame.copy())[..., :3] for frame in ImageSequence.Iterator(image)]), cells[..., :3])
        image.seek(1)
        same(WHOLE(image)[..., :3], cells[1, ..., :3])


def test_previews_are_no_frames(tmp_path):
    large, small = picture(), picture().resize((6, 4))
    for kind, frames in (("TIFF", [large, small]), ("MPO", [large, large])):
        with saved([frame.copy() for frame in frames], kind, tmp_path / kind) as image:
            same(WHOLE(image), np.asarray(image))
    with saved([small, large], "TIFF", tmp_path / "pages") as image, pytest.raises(fs.SlicingError, match="sizes"):
        WHOLE(image)


@pytest.mark.parametrize("is_on_disk", [False, True])
@pytest.mark.parametrize("kind", ["GIF", "TIFF", "PNG", "JPEG", "WEBP"])
def test_a_loaded_picture_serves_after_its_file_is_closed(kind, is_on_disk, tmp_path):
    picture().save(where := tmp_path / "one" if is_on_disk else io.BytesIO(), kind)
    with Image.open(where) as image:
        image.load()
    same(WHOLE(image), np.asarray(image.convert("RGB")))


def test_an_image_file_serves_everywhere(tmp_path):
    picture().save(tmp_path / "in.png")
    with Image.open(tmp_path / "in.png") as image:
        x, tiles = np.asarray(image), fs.HaloSlicer.for_model(np.square, image, (8, 8, -1), slice="x", unslice="y")
        same(fs.Network([fs.ModelOp(np.square, "x", "y")], slicers=tiles).transform({"x": image}, "infer")["y"], x * x)
        assert fs.sliced(identity, TILES).verify(image) == 0
        assert fs.plot_plan(fs.sliced(identity, TILES).plan(image), image).axes[0].images


def test_an_image_may_be_a_mask():
    mask = Image.fromarray(np.array([[255, 0]], "uint8"))
    same(
        fs.sliced(identity, fs.MaskedSlicer(fs.SlidingSlicer((1, 2)), mask))(np.ones((1, 4))),
        np.array([[1.0, 1, 0, 0]]),
    )


def test_beside_an_array_an_image_of_another_size_goes_whole_and_a_named_one_is_cut():
    def model(x, image):
        return x + np.shape(image)[0]

    x = np.zeros((20, 30))
    assert fs.sliced(model, fs.SlidingSlicer((8, 8, ...)))(x, picture().resize((5, 4))).max() == 4
    assert fs.sliced(model, fs.SlidingSlicer((8, 8, ...), slice=(0, 1), unslice=0))(x, picture()).max() == 8


class OnDevice:
    """What CuPy's array shows of itself. A real one cannot be made without a GPU."""

    def __init__(self, shape):
        self.shape, self.dtype, self.__cuda_array_interface__ = shape, np.dtype("float32"), {}

    def __getitem__(self, index):
        return OnDevice(np.empty(self.shape)[index].shape)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")


@pytest.mark.parametrize(
    "call",
    [
        lambda: fs.sliced(identity, TILES)(OnDevice((16, 16))),
        lambda: fs.sliced(identity, fs.FlipSlicer(0))(OnDevice((16, 16))),
        lambda: fs.sliced(identity, TILES).store(np.empty((16, 16)), OnDevice((16, 16))),
        lambda: fs.sliced(lambda x: OnDevice(x.shape), TILES)(np.ones((16, 16))),
    ],
)
def test_a_cupy_array_is_refused_with_the_way_to_convert_it(call):
    with pytest.raises(TypeError, match=r"torch.from_dlpack\(x\)"):
        call()


@dataclass
class Recording:
    samples: np.ndarray
    names: tuple
    rate: float


class RecordingWrapper(fs.Wrapper):
    def owns(self, x):
        return isinstance(x, Recording)

    def unwrap(self, x):
        return x.samples

    def axis_names(self, x):
        return x.names

    def wrap(self, result, like, axes):
        self.axes = list(axes)
        return Recording(result, like.names, like.rate / axes[like.names.index("time")].step)


@pytest.mark.parametrize("window", [(-1, 8), {"time": 8}])
def test_a_plugin_wraps_its_own_kind_even_if_that_is_a_container(window):
    fs.register_wrapper(wrapper := RecordingWrapper())
    x = Recording(noise(2, 40), ("channel", "time"), 100)
    tiled = fs.sliced(
        lambda batch: batch["sound"][:1, 2:-2:2], fs.HaloSlicer(window, 2, valid=True, align=2, scale=0.5)
    )
    y = tiled({"sound": x})
    close(y.samples, x.samples[:1, 2:-2:2])
    assert (y.rate, wrapper.axes) == (50, [fs.ResultAxis(1, 0), fs.ResultAxis(18, 1, 2.5, 2)])
    close(tiled.store(np.empty((1, 18)), {"sound": x}), y.samples)
    with pytest.raises(fs.SlicingError, match="written over the input"):
        fs.sliced(identity, fs.SlidingSlicer(window)).store(x.samples, x)


def test_a_plugin_that_cannot_transpose_says_so():
    fs.register_wrapper(RecordingWrapper())
    a, b = (Recording(noise(8, 8), names, 1) for names in (("channel", "time"), ("time", "channel")))
    with pytest.raises(fs.SlicingError, match="give RecordingWrapper a transpose method"):
        fs.sliced(np.add, fs.SlidingSlicer({"time": 4}))(a, b)


def test_nothing_is_imported_until_such_an_array_is_seen():
    code = """
import sys, numpy as np, fe_slicing as fs
fs.Inferer(fs.ConcatSlicer(2))(np.ones(4), abs)
libraries = ("monai", "xarray", "PIL", "pillow", "torch")
print([name for name in sys.modules if name.split(".")[-1].lstrip("_") in libraries])
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
