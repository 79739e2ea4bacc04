"""The manual's nnU-Net prediction, beside that of the nnunetv2 package."""

import copy
import functools
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from nnunetv2.inference import predict_from_raw_data
from nnunetv2.inference.export_prediction import convert_predicted_logits_to_segmentation_with_correct_shape
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from scipy import ndimage

PAGE = (Path(__file__).parents[1] / "docs" / "scans.md").read_text()
CODE = re.search(r"^## nnU-Net's prediction\n.*?^```python\n(.*?)^assert", PAGE, re.DOTALL | re.MULTILINE)[1]
PATCH, CLASSES = (16, 24, 24), 4


def smooth(shape, seed):
    values = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(1, *shape)), (0, 2, 3, 3))
    return (values / values.std()).astype("float32")


@functools.cache
def fold(seed, steps):
    """It learns bands of brightness. It pads and normalises, so a window in another place would give other labels."""
    torch.manual_seed(seed)
    layers = {"norm_op": torch.nn.InstanceNorm3d, "norm_op_kwargs": {"affine": True}, "nonlin": torch.nn.LeakyReLU}
    network = PlainConvUNet(1, 2, (4, 8), torch.nn.Conv3d, 3, (1, 2), 1, CLASSES, 1, **layers)
    with torch.no_grad():  # So that every class occurs without training too.
        network.decoder.seg_layers[-1].bias -= network(torch.randn(1, 1, *PATCH)).mean((0, 2, 3, 4))
    optimizer = torch.optim.Adam(network.parameters(), 0.03)
    for step in range(steps):
        x = torch.from_numpy(smooth(PATCH, 1000 * (seed + 1) + step))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(x[None]), torch.bucketize(x, torch.tensor([-0.7, 0, 0.7]))).backward()
        optimizer.step()
    return network.eval()


def their_labels(folds, scan, spacing, planned):
    """Returns the labels, and the scan as their network got it."""
    resampling = {}
    for name, order in (("data", 3), ("seg", 1), ("probabilities", 1)):
        options = {"is_seg": name == "seg", "order": order, "order_z": 0, "force_separate_z": None}
        resampling |= {
            f"resampling_fn_{name}": "resample_data_or_seg_to_shape",
            f"resampling_fn_{name}_kwargs": options,
        }
    own = {"patch_size": PATCH, "spacing": planned, "architecture": {}, "preprocessor_name": "DefaultPreprocessor"}
    own |= {"normalization_schemes": ["ZScoreNormalization"], "use_mask_for_norm": [False], **resampling}
    orders = dict.fromkeys(["transpose_forward", "transpose_backward"], (0, 1, 2))
    plans = PlansManager(
        {"configurations": {"3d": own}, "foreground_intensity_properties_per_channel": {"0": {}}, **orders}
    )
    configuration = plans.get_configuration("3d")
    dataset = {"labels": {"background": 0, **{str(n): n for n in range(1, CLASSES)}}}
    predictor = predict_from_raw_data.nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False)
    weights = [network.state_dict() for network in folds]
    predictor.manual_initialization(copy.deepcopy(folds[0]), plans, configuration, weights, dataset, "", (0, 1, 2))
    preprocessor = configuration.preprocessor_class(verbose=False)
    data, _, notes = preprocessor.run_case_npy(scan, None, {"spacing": spacing}, plans, configuration, dataset)
    logits = predictor.predict_logits_from_preprocessed_data(data := torch.from_numpy(data))
    arguments = logits, plans, configuration, predictor.label_manager, notes
    return convert_predicted_logits_to_segmentation_with_correct_shape(*arguments), data


@pytest.mark.parametrize(
    ("shape", "spacing", "planned", "mode"),
    [
        ((41, 50, 47), (1.0, 0.8, 0.8), (1.5, 1.1, 1.1), "linear"),
        ((11, 60, 25), (1.0, 0.8, 0.8), (1.2, 1.1, 1.1), "linear"),
        ((14, 56, 61), (5.0, 0.7, 0.7), (3.0, 1.0, 1.0), ("nearest", "linear", "linear")),
    ],
    ids=["plain", "thin", "anisotropic"],
)
@pytest.mark.parametrize("is_trained", [True, False])
def test_the_labels_agree(shape, spacing, planned, mode, is_trained, monkeypatch):
    """nnU-Net sums in float16, which blurs the near ties of an untrained network. For that one it is given float32."""
    scan, folds, names = smooth(shape, 0), [fold(seed, 150 * is_trained) for seed in range(2)], {}
    with monkeypatch.context() as patch:
        if not is_trained:
            wide = functools.partial(predict_from_raw_data.compute_gaussian, dtype=torch.float32)
            patch.setattr(predict_from_raw_data, "compute_gaussian", wide)
            patch.setattr(torch, "half", torch.float32)
        expected, data = their_labels(folds, scan, spacing, planned)
    exec(CODE, names)
    found = names["nnunet_labels"](folds, data, PATCH, shape, mode)
    assert np.bincount(expected.ravel(), minlength=CLASSES).min() > 0.02 * expected.size
    assert (found == expected).mean() >= (0.999 if is_trained else 0.9999)
