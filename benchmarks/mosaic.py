"""DETR on mosaics of photographs, beside SAHI's merging. The references are model-labelled: DETR's boxes on each one.

The photographs ship with scikit-image. The cat is by Stefan van der Walt, the cup by Rachel Michetti and the cameraman
by Lav Varshney (all CC0); the astronaut is NASA's; and the motorcycle is from the Middlebury 2014 stereo benchmark, by
Nera Nesic, Porter Westling, Xi Wang, York Kitajima, Greg Krathwohl and Daniel Scharstein.
"""

import functools

import numpy as np
import torch
from PIL import Image
from skimage import data
from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

import fe_slicing as fs
from benchmarks.measure import header, row
from benchmarks.objects import Detections, beside_sahi, sahi
from benchmarks.scenes import f1

NAME, SHAPE, WINDOW, SURE = "facebook/detr-resnet-50", (1500, 2100), 512, 0.9
PHOTOS = (data.stereo_motorcycle()[0], data.coffee(), data.astronaut(), data.chelsea(), np.dstack([data.camera()] * 3))
MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])  # ImageNet's.
WINDOWS = fs.SlidingSlicer((WINDOW, WINDOW), overlap=0.25)


def load_detr():
    """The checkpoint's backbone is laid out for timm. With its weights renamed, transformers' own ResNet stands in."""
    config, renamed = DetrConfig.from_pretrained(NAME), {}
    config.backbone_config = ResNetConfig(out_features=["stage4"])
    for part, short, position in (("convolution", "conv", 0), ("normalization", "bn", 1)):
        renamed[rf"model\.{short}1\."] = f"model.embedder.embedder.{part}."
        for stage in range(4):
            old, new = rf"layer{stage + 1}\.(\d)\.", rf"encoder.stages.{stage}.layers.\1."
            renamed[rf"{old}downsample\.{position}"] = f"{new}shortcut.{part}"
            renamed |= {f"{old}{short}{n + 1}": f"{new}layer.{n}.{part}" for n in range(3)}
    return DetrForObjectDetection.from_pretrained(NAME, config=config, key_mapping=renamed).eval()


def detected(detr, picture):
    """Rows of "xyxy", score and class. A picture is shrunk to 1,024 pixels at most."""
    (height, width), small = picture.shape[:2], Image.fromarray(picture)
    small.thumbnail((1024, 1024))
    with torch.no_grad():
        output = detr(((torch.tensor(np.array(small)) / 255 - MEAN) / STD).permute(2, 0, 1)[None])
    scores, labels = output.logits[0].softmax(-1)[:, :-1].max(-1)
    centres, sizes = output.pred_boxes[0].split(2, 1)
    boxes = torch.hstack([centres - sizes / 2, centres + sizes / 2]).clip(0, 1) * torch.tensor([width, height] * 2)
    return torch.column_stack([boxes, scores, labels])[scores > SURE].double().numpy()


def mosaic(detr, seed):
    """Photographs at several sizes on a grey wall, and the boxes that DETR finds in each one alone."""
    rng, wall, references = np.random.default_rng(seed), np.full((*SHAPE, 3), 128, "uint8"), []
    is_taken = np.zeros(SHAPE, bool)
    for attempt in range(400):
        photo = PHOTOS[rng.integers(len(PHOTOS))]
        height, width = (np.array(photo.shape[:2]) * rng.uniform(0.5, 1.6 if attempt < 4 else 0.8)).astype(int)
        top, left = rng.integers(0, np.subtract(SHAPE, (height, width)))
        if not is_taken[cells := np.s_[top : top + height, left : left + width]].any():
            wall[cells] = Image.fromarray(photo).resize((width, height))
            is_taken[max(0, top - 10) : top + height + 10, max(0, left - 10) : left + width + 10] = True
            references.append(np.add(detected(detr, wall[cells]), [left, top, left, top, 0, 0]))
    return wall, np.vstack(references)


def _by_class(rows):
    """Boxes of different classes are moved far apart, so that they cannot match."""
    return rows[:, :4] + 10 * max(SHAPE) * rows[:, 5:]


def compared(detect, references, slicer):
    scene = Detections(SHAPE, detect, slicer)
    predictions = scene.for_sahi()

    def theirs(setting):
        rows = [[*one.bbox.to_xyxy(), 0, one.category.id] for one in sahi(predictions, setting)]
        return f1(_by_class(np.array(rows)), _by_class(references))

    return f1(_by_class(scene.ours()), _by_class(references)), theirs


if __name__ == "__main__":
    model, walls = load_detr(), []
    for picture, found in (mosaic(model, seed) for seed in range(5)):
        detect = functools.cache(lambda at, picture=picture: detected(model, picture[at[1] : at[3], at[0] : at[2]]))
        walls.append((detect, found))
    title = f"F1 against {sum(len(found) for _, found in walls)} model-labelled boxes, mean of {len(walls)} mosaics"
    header(title, "ours", "our worst", "SAHI's default", "SAHI's best", "which is")
    for name, slicer in (("tiles", WINDOWS), ("tiles and the whole", fs.ChainSlicer(WINDOWS, fs.SlidingSlicer(SHAPE)))):
        row(name, *beside_sahi(compared(*wall, slicer) for wall in walls))
