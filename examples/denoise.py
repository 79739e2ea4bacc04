"""Fit a small denoiser for a few seconds, then run it window by window over a photograph."""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from skimage import data

import fe_slicing as fs

NOISE, CROP = 0.1, 40


class Denoiser(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.noise = torch.nn.Sequential(
            torch.nn.Conv2d(3, 16, 3, padding=1),
            torch.nn.ReLU(),
            torch.nn.Conv2d(16, 16, 3, padding=2, dilation=2),
            torch.nn.ReLU(),
            torch.nn.Conv2d(16, 3, 3, padding=1),
        )

    def forward(self, image):
        return image - self.noise(image - 0.5)


def load(path):
    """A picture as float32 (1, 3, height, width), from 0 to 1."""
    if path is None:
        pixels = data.retina() / 255  # CC0, by Mikael Häggström.
    else:
        with Image.open(path) as file:
            picture = ImageOps.exif_transpose(file)
            if picture.mode.startswith(("I", "F")):  # Converting these to RGB would clip them at 255.
                grey = np.asarray(picture, "float64")
                pixels = np.dstack([(grey - grey.min()) / (np.ptp(grey) or 1)] * 3)
            else:
                pixels = np.asarray(picture.convert("RGB")) / 255
    return pixels.astype("float32").transpose(2, 0, 1)[None]


def noisy(clean, rng):
    return clean + rng.normal(0, NOISE, clean.shape).astype("float32")


def fit(clean, steps, rng):
    model = fs.build(Denoiser, lambda weights: torch.optim.Adam(weights, 3e-3))
    network = fs.Network(
        ops=[
            fs.ModelOp(model, "noisy", "guess"),
            fs.MeanSquaredError(("guess", "clean"), "loss"),
            fs.UpdateOp(model, "loss", merge_grad=1),
        ],
        slicers=[fs.ConcatSlicer(8, slice=("noisy", "clean"), unslice=None), fs.MeanUnslicer("loss")],
    )
    height, width = (min(CROP, length) for length in clean.shape[2:])
    for _ in range(steps):
        corners = rng.integers(0, (clean.shape[2] - height + 1, clean.shape[3] - width + 1), (32, 2))
        crops = np.concatenate([clean[..., y : y + height, x : x + width] for y, x in corners])
        network.transform({"noisy": noisy(crops, rng), "clean": crops}, mode="train")
    return model.eval()


def psnr(picture, clean):
    return -10 * np.log10(np.mean((picture.clip(0, 1) - clean) ** 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", type=Path, help="default: a photograph of a retina")
    parser.add_argument("--out", type=Path, default=Path("out/denoised.png"))
    parser.add_argument("--steps", type=int, default=120, help="training batches")
    options = parser.parse_args()
    try:
        clean = load(options.picture)
    except OSError as error:
        parser.error(f"cannot read the picture: {error}")
    rng = np.random.default_rng(0)
    torch.manual_seed(0)

    print("Fitting a denoiser on crops of the picture, with noise added...")
    start = time.perf_counter()
    model = fit(clean, options.steps, rng)
    print(f"Fitted in {time.perf_counter() - start:.1f} s")

    windows = fs.SlidingSlicer((-1, -1, 128, 128), overlap=0.5, unslice_mode="gaussian")
    denoise = fs.sliced(model, windows, slices_per_call=8, progress=True)
    before = noisy(clean, rng)
    print(denoise.plan(before), flush=True)
    start = time.perf_counter()
    after = denoise(before)
    seconds = time.perf_counter() - start

    options.out.parent.mkdir(parents=True, exist_ok=True)
    pair = np.concatenate([before, after], axis=3)[0].transpose(1, 2, 0)
    Image.fromarray((pair.clip(0, 1) * 255).round().astype("uint8")).save(options.out)
    low, high = psnr(before, clean), psnr(after, clean)
    print(f"PSNR {low:.1f} dB -> {high:.1f} dB (gain {high - low:.1f} dB), denoised in {seconds:.2f} s")
    print(f"Before and after: {options.out}")


if __name__ == "__main__":
    main()
