"""The sliding-window jobs. All use Gaussian blending and overlap 0.5."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

import fe_slicing as fs


class Light(nn.Module):
    """Pointwise: the first channel times one gain for each class."""

    def __init__(self, gains):
        super().__init__()
        self.register_buffer("gains", torch.from_numpy(gains))

    def forward(self, x):
        return x[:, :1] * self.gains


class SmallUNet(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU())
        self.below = nn.Sequential(nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU(), nn.ConvTranspose2d(16, 8, 2, 2))
        self.last = nn.Conv2d(8, classes, 1)

    def forward(self, x):
        x = self.first(x)
        return self.last(x + self.below(x))


def to_labels(scores):
    return scores.argmax(1, keepdim=True).to(torch.uint8)


@dataclass(frozen=True)
class Case:
    size: tuple[int, ...]
    window: int
    classes: int
    per_call: int
    channels: int = 1
    labels: bool = False
    unet: bool = False

    def __str__(self):
        shape = "x".join(map(str, [self.channels] * (self.channels > 1) + list(self.size)))
        kind = "U-Net" if self.unet else "to labels" if self.labels else "light"
        return f"{shape}, window {self.window}, {self.classes} classes, {self.per_call} per call, {kind}"

    def uneven(self):
        return replace(self, size=tuple(length - 5 - 2 * axis for axis, length in enumerate(self.size)))

    def data(self):
        return np.random.default_rng(0).standard_normal((1, self.channels, *self.size), "float32")

    def gains(self):
        return np.linspace(-1, 2, self.classes, dtype="float32").reshape(1, -1, *[1] * len(self.size))

    def model(self):
        torch.manual_seed(0)
        return (SmallUNet(self.classes) if self.unet else Light(self.gains())).eval()

    def slicer(self, **keys):
        window = (-1, -1, *[self.window] * len(self.size))
        finish = to_labels if self.labels else None
        return fs.SlidingSlicer(window, overlap=0.5, unslice_mode="gaussian", finish=finish, **keys)

    def sliced(self, model):
        return fs.sliced(model, self.slicer(), slices_per_call=self.per_call)

    def floor(self, model, piece_of, x):
        """A function that only calls the model, as often and on the same shapes, with input made beforehand."""
        full, rest = divmod(len(self.sliced(model).plan(x)), self.per_call)
        shape = (self.channels, *[self.window] * len(self.size))
        group, last = (
            piece_of(np.random.default_rng(0).standard_normal((n, *shape), "float32")) for n in (self.per_call, rest)
        )

        def run():
            for pieces in [group] * full + [last] * bool(rest):
                model(pieces)

        return run

    def weights(self):
        """Our Gaussian, over one window."""
        taper = np.exp(-0.5 * ((np.arange(self.window) - (self.window - 1) / 2) / (self.window / 8)) ** 2)
        return torch.tensor(np.prod(np.meshgrid(*[taper] * len(self.size), indexing="ij"), axis=0), dtype=torch.float32)

    def monai(self, model, x, our_weights=False, **options):
        from monai.inferers import sliding_window_inference

        if our_weights:  # MONAI floors its own Gaussian at 1e-3.
            options["roi_weight_map"] = self.weights()
        roi = [self.window] * len(self.size)
        scores = sliding_window_inference(x, roi, self.per_call, model, 0.5, "gaussian", **options)
        return to_labels(scores) if self.labels else scores


CASES = [
    Case((192, 192, 192), 64, 14, 1),
    Case((4096, 4096), 256, 4, 8, channels=3),
    Case((2048, 2048), 32, 2, 64),
    Case((768, 192, 192), 48, 24, 1, labels=True),
    Case((2048, 2048), 256, 4, 4, channels=3, unet=True),
]
