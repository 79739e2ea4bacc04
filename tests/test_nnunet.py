"""The manual's nnU-Net prediction, beside that of the nnunetv2 package."""

import copy
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from nnunetv2.inference.export_prediction import convert_predicted_logits_to_segmentation_with_correct_shape
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from scipy import ndimage

PAGE = (Path(__file__).parents[1] / "docs" / "scans.md").read_text()
CODE = re.search(r"^## nnU-Net's prediction\n.*?^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)[1]
PATCH, CLASSES = (16, 24, 24), 4


def fold(seed):
    """Its weights are random. It pads and normalises, so a window in another place would give other labels."""
    torch.manual_seed(seed)
    layers = {"norm_op": torch.nn.InstanceNorm3d, "norm_op_kwargs": {"affine": True}, "nonlin": torch.nn.LeakyReLU}
    network = PlainConvUNet(1, 2, (4, 8), torch.nn.Conv3d, 3, (1, 2), 1, CLASSES, 1, **layers).eval()
    head = network.decoder.seg_layers[-1]
    with torch.no_grad():
        head.bias -= network(torch.randn(1, 1, *PATCH)).mean((0, 2, 3, 4))  # So that every class occurs.
    return network


def their_labels(folds, scan, spacing, planned):
    """Returns the labels, and the scan as their network got it."""
    resampling = {}
    for name, order in (("data", 3), ("seg", 1), ("probabilities", 1)):
        options = {"is_seg": name == "seg", "order": order, "order_z": 0, "force_separate_z": None}
        resampling |= {f"resampling_fn_{name}": "resample_data_or_seg_to_shape", f"resampling_fn_{name}_kwargs": options}
    own = {"patch_size": PATCH, "spacing": planned, "architecture": {}, "preprocessor_name": "DefaultPreprocessor"}
    own |= {"normalization_schemes": ["ZScoreNormalization"], "use_mask_for_norm": [False], **resampling}
    orders = dict.fromkeys(["transpose_forward", "transpose_backward"], (0, 1, 2))
    plans = PlansManager({"configurations": {"3d": own}, "foreground_intensity_properties_per_channel": {"0": {}}, **orders})
    configuration = plans.get_configuration("3d")
    dataset = {"labels": {"background": 0, **{str(n): n for n in range(1, CLASSES)}}}
    predictor = nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False)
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
def test_the_labels_agree(shape, spacing, planned, mode):
    scan = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(1, *shape)), (0, 2, 3, 3)).astype("float32")
    folds, names = [fold(0), fold(1)], {}
    expected, data = their_labels(folds, scan, spacing, planned)
    exec(CODE, names)
    found = names["nnunet_labels"](folds, data, PATCH, shape, mode)
    assert np.bincount(expected.ravel(), minlength=CLASSES).min() > 0.02 * expected.size
    print((found == expected).mean())
    assert (found == expected).mean() >= 0.999
