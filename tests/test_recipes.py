"""The recipes, each on files made here, and checked against the job done whole."""

import re
from pathlib import Path

import nibabel
import numpy as np
import onnx
import pytest
import rasterio
import rioxarray  # noqa: F401 - for its accessor.
import skimage.data
import tifffile
import torch
import xarray
from PIL import Image

from tests.support import close, noise, onnx_model, same

PAGE = (Path(__file__).parents[1] / "docs" / "recipes.md").read_text()
RECIPES = dict(re.findall(r"^## (.*?)\n.*?^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE))


@pytest.fixture
def cook(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(title, **names):
        exec(compile(RECIPES[title], title, "exec"), names)
        return names

    return run


def pointwise(weights, biases, rank=2):
    model = (torch.nn.Conv2d, torch.nn.Conv3d)[rank - 2](len(weights[0]), len(weights), 1)
    model.weight.data, model.bias.data = torch.tensor(weights).view(model.weight.shape), torch.tensor(biases)
    return model.requires_grad_(False)


def test_each_is_short():
    assert len(RECIPES) == PAGE.count("```python") == 5
    assert all(len(code.splitlines()) < 15 for code in RECIPES.values())


def test_ct(cook):
    affine, organ = (
        np.array([[-3, 0, 0, 90], [0, 3, 0, -40], [0, 0, 4.5, 5], [0, 0, 0, 1]]),
        np.zeros((60, 55, 30), "int16"),
    )
    organ[10:45, 20:50, 3:9] = 100
    nibabel.Nifti1Image(organ, affine).to_filename("ct.nii.gz")
    cook("CT with MONAI", model=pointwise([[0.0], [1.0]], [60.0, 0.0], rank=3))
    labels = nibabel.load("out/ct/ct_seg.nii.gz")
    same(labels.affine, affine)
    same(labels.get_fdata(), organ / 100)


def test_nifti(cook):
    affine, values = np.array([[0, -1, 0, 90], [0.8, 0, 0, -40], [0, 0, 4.5, 5], [0, 0, 0, 1]]), noise(190, 60, 30)
    scan = nibabel.Nifti1Image(values * 1000, affine, dtype="int16")
    scan.to_filename("ct.nii.gz")
    model = pointwise([[0.0], [1.0], [2.0]], [400.0, 0.0, -600.0], rank=3)
    cook("NIfTI to NIfTI", model=model)
    whole, resized = nibabel.load("ct.nii.gz").get_fdata(dtype="float32"), torch.nn.functional.interpolate
    scores = model(resized(torch.tensor(whole)[None, None], (101, 40, 90), mode="trilinear"))
    expected, labels = resized(scores, whole.shape, mode="trilinear").argmax(1)[0], nibabel.load("labels.nii.gz")
    close(labels.affine, affine)
    assert len(expected.unique()) == 3
    assert (np.asarray(labels.dataobj) == expected.numpy()).mean() > 0.9999


def test_raster(cook):
    transform, bands = rasterio.Affine(10, 0, 399_960, 0, -10, 5_300_040), noise(3, 600, 500, dtype="uint16")
    with rasterio.open("scene.tif", "w", "GTiff", 500, 600, 3, "EPSG:32633", transform, "uint16") as scene:
        scene.write(bands)
    model = torch.nn.Conv2d(3, 2, 2, stride=2).requires_grad_(False)
    cook("A raster", model=model)
    stored = xarray.open_zarr("cover.zarr").result
    with rasterio.open("cover.tif") as cover:
        assert (cover.bounds, cover.crs) == (scene.bounds, "EPSG:32633") == (stored.rio.bounds(), stored.rio.crs)
        for values in (cover.read(), stored.values):
            close(values, model(torch.tensor(bands).float()), 1e-4)


def test_slide(cook):
    pixels = np.full((1536, 2048, 3), 245, "uint8")
    pixels[300:812, 500:900] = skimage.data.immunohistochemistry()[:, :400].clip(0, 200)
    with tifffile.TiffWriter("slide.tif") as slide:
        slide.write(pixels, subifds=2, tile=(256, 256), compression="zlib")
        for step in (2, 4):
            slide.write(pixels[::step, ::step], subfiletype=1, tile=(256, 256), compression="zlib")
    model = pointwise([[1.0, 0, 1], [0, 1, 0]], [1.0, 1.0])
    scores = cook("A pyramidal slide with a tissue mask", model=model)["scores"][:]
    close(scores[:, 300:812, 500:900], model(torch.tensor(pixels).permute(2, 0, 1) / 255)[:, 300:812, 500:900])
    assert not scores[:, :, 1100:].any()


def test_onnx(cook):
    kernel = np.pad(noise(2, 3, 1, 1), [(0, 0), (0, 0), (1, 1), (1, 1)])
    onnx.save(onnx_model(kernel, (4, 224, 224)), "model.onnx")
    Image.fromarray(skimage.data.astronaut()).save("photo.jpg")
    with Image.open("photo.jpg") as photo:
        close(cook("ONNX")["scores"], np.asarray(photo) / 255 @ kernel[:, :, 1, 1].T)
