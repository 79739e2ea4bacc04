# %% [markdown]
# # A detector over a large picture
#
# DETR looks at a picture window by window, and `BoxUnslicer` makes one box of each object, whichever windows saw it.
# The first run downloads `facebook/detr-resnet-50` from Hugging Face.

# %%
from collections import Counter
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from PIL import Image
from skimage import data
from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

import fe_slicing as fs

# %% [markdown]
# ## The picture
#
# Photographs are scattered over a wall, so we know what there is to find. They ship with scikit-image: the cat is by
# Stefan van der Walt, the cup by Rachel Michetti and the cameraman by Lav Varshney (all CC0); the astronaut is NASA's;
# and the motorcycle is from the Middlebury 2014 stereo benchmark, by Nera Nesic, Porter Westling, Xi Wang, York
# Kitajima, Greg Krathwohl and Daniel Scharstein.

# %%
PHOTOS = [
    ("motorcycle", data.stereo_motorcycle()[0]),
    ("cup", data.coffee()),
    ("person", data.astronaut()),
    ("cat", data.chelsea()),
    ("person", np.dstack([data.camera()] * 3)),
]
rng, hung = np.random.default_rng(3), Counter()
wall, is_taken = np.full((1400, 2000, 3), 128, "uint8"), np.zeros((1400, 2000), bool)
for attempt in range(400):
    name, photo = PHOTOS[rng.integers(len(PHOTOS))]
    height, width = (np.array(photo.shape[:2]) * rng.uniform(0.35, 1.4 if attempt < 4 else 0.8)).astype(int)
    top, left = rng.integers(0, 1400 - height), rng.integers(0, 2000 - width)
    if not is_taken[top : top + height, left : left + width].any():
        wall[top : top + height, left : left + width] = Image.fromarray(photo).resize((width, height))
        is_taken[max(0, top - 10) : top + height + 10, max(0, left - 10) : left + width + 10] = True
        hung[name] += 1
print(f"On the wall: {sorted(hung.items())}")

# %% [markdown]
# ## The detector
#
# The checkpoint's backbone is laid out for timm. Renaming its weights lets transformers' own ResNet stand in, so that
# neither timm nor torchvision is needed. With those installed, `from_pretrained(NAME)` is enough.

# %%
NAME = "facebook/detr-resnet-50"
config = DetrConfig.from_pretrained(NAME)
config.backbone_config = ResNetConfig(out_features=["stage4"])
renamed = {}
for part, short, position in (("convolution", "conv", 0), ("normalization", "bn", 1)):
    renamed[rf"model\.{short}1\."] = f"model.embedder.embedder.{part}."
    for stage in range(4):
        old, new = rf"layer{stage + 1}\.(\d)\.", rf"encoder.stages.{stage}.layers.\1."
        renamed[rf"{old}downsample\.{position}"] = f"{new}shortcut.{part}"
        renamed |= {f"{old}{short}{n + 1}": f"{new}layer.{n}.{part}" for n in range(3)}
detr = DetrForObjectDetection.from_pretrained(NAME, config=config, key_mapping=renamed).eval()

# %% [markdown]
# The function takes a batch of windows, and returns a record for each. DETR's boxes are shares of the window, so it
# scales them to pixels. It also drops the doubtful ones: merging keeps whatever it is given.

# %%
MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])  # ImageNet's.
WANTED = torch.tensor([config.label2id[name] for name in hung])


def detect(windows):
    output = detr(((windows / 255 - MEAN) / STD).permute(0, 3, 1, 2))
    height, width = windows.shape[1:3]
    boxes = output.pred_boxes * torch.tensor([width, height, width, height])
    scores, labels = output.logits.softmax(-1)[..., :-1].max(-1)
    keeps = (scores > 0.9) & torch.isin(labels, WANTED)
    return [
        {"boxes": boxes[n, keep], "scores": scores[n, keep], "labels": labels[n, keep]} for n, keep in enumerate(keeps)
    ]


# %% [markdown]
# ## Every window's boxes, and then merged
#
# `threshold=None` only moves the boxes to the wall's coordinates, which shows what the merging starts from.

# %%
windows = fs.SlidingSlicer((512, 512, -1), overlap=0.25)
figure, panels = plt.subplots(1, 2, figsize=(20, 7.4), layout="constrained")
for panel, title, threshold in zip(panels, ("Only shifted", "Merged"), (None, 0.5), strict=True):
    unslicer = fs.BoxUnslicer(format="cxcywh", threshold=threshold)
    find = fs.sliced(detect, [windows, unslicer], slices_per_call=4, join="stack")
    found = find(torch.from_numpy(wall))
    names = [config.id2label[label] for label in found["labels"].tolist()]
    print(f"{title}: {sorted(Counter(names).items())}")

    panel.imshow(wall)
    panel.set(title=f"{title}: {len(names)} boxes", xticks=[], yticks=[])
    for rows, columns, _ in find.plan(wall).windows:
        panel.add_patch(plt.Rectangle((columns.start, rows.start), 512, 512, fill=False, color="white", alpha=0.3))
    for name, (x, y, width, height) in zip(names, found["boxes"].tolist(), strict=True):
        corner, colour = (x - width / 2, y - height / 2), ("cyan", "lime", "yellow", "magenta")[list(hung).index(name)]
        panel.add_patch(plt.Rectangle(corner, width, height, fill=False, color=colour, linewidth=1.5))
        panel.text(*corner, name, color=colour, va="bottom")

Path("out").mkdir(exist_ok=True)
figure.savefig("out/09_boxes.png")

# %% [markdown]
# One cat at the lower right has a tall, narrow box. DETR was sure of it only in windows that cut it, and in one of
# those drew the box on down to the next cat. Merging keeps the two apart, but cannot mend the box.
