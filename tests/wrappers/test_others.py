"""PIL images, arrays on a GPU that have no backend, and a plugin's wrapper."""

import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from PIL import Image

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


def test_beside_an_array_an_image_is_cut_only_if_it_is_named():
    def model(x, image):
        return x + np.shape(image)[0]

    x = np.zeros((20, 30))
    assert fs.sliced(model, fs.SlidingSlicer((8, 8, ...)))(x, picture().resize((5, 4))).max() == 4
    assert fs.sliced(model, fs.SlidingSlicer((8, 8, ...), slice=(0, 1), unslice=0))(x, picture()).max() == 8
    with pytest.warns(fs.SlicingWarning, match="PIL image at 1 goes whole"):
        assert fs.sliced(model, fs.SlidingSlicer((8, 8, ...)))(x, picture()).max() == 20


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
