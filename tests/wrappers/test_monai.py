"""MetaTensors and the Inferer, in MONAI's own pipelines."""

import copy
import io
import json
import pickle

import nibabel
import numpy as np
import pytest
import torch
from monai import transforms
from monai.bundle import ConfigParser
from monai.data import DataLoader, Dataset, MetaTensor, decollate_batch, list_data_collate
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.inferers import SlidingWindowInferer

import fe_slicing as fs
from tests.support import Halves, Recorder, close, identity, noise, same

AFFINE = np.array([[0, -1.5, 0, 40], [-0.8, 0, 0, -12], [0, 0, 2.5, 7], [0, 0, 0, 1]])


def scan(shape=(1, 12, 16, 20), shift=0):
    affine = AFFINE + np.eye(4, k=3) * shift
    image = MetaTensor(noise(*shape, seed=shift), meta={"affine": affine, "filename_or_obj": f"scan{shift}.nii"})
    return transforms.Flip(0)(image)


def batch():
    return list_data_collate([scan(), scan(shift=5)])


def positions(x):
    """Each cell's place in the world, as three channels."""
    if x.is_batch:
        return torch.stack([positions(sample) for sample in decollate_batch(x)])
    cells = np.stack([*np.indices(x.shape[-3:]), np.ones(x.shape[-3:])])
    return torch.from_numpy(np.tensordot(x.affine.numpy()[:3], cells, 1))


def holding_positions(x):
    return MetaTensor(positions(x)).copy_meta_from(x)


WINDOWS = fs.SlidingSlicer((..., 8, 8, 8), overlap=0.5)


class Thirds(fs.SlidingSlicer):
    def _plan(self, context):
        class Own(fs.Plan):
            def __len__(self):
                return 3

            def window(self, index):
                return (*[slice(None)] * 4, slice(6 * index, 6 * index + 8))

        return Own()


@pytest.mark.parametrize("per_call", [1, 3])
@pytest.mark.parametrize(
    "slicer",
    [
        WINDOWS,
        fs.SlidingSlicer((-1, -1, 1, 8, 8), squeeze_window=True),
        fs.HaloSlicer((..., 6, 6, 6), 2),
        fs.HaloSlicer((..., 6, 6, 6), 2, pad_mode="mirror"),
        fs.AxisSlicer(0),
        fs.AxisSlicer(-1),
        fs.ConcatSlicer(1),
        fs.FlipSlicer((2, 3)),
        fs.NestedSlicer(fs.AxisSlicer(2), fs.NestedSlicer(fs.SlidingSlicer((..., 8, 8)), fs.FlipSlicer(-1))),
        fs.MaskedSlicer(WINDOWS, np.ones((2, 2, 2))),
        [fs.ConcatSlicer(1), fs.ConcatUnslicer()],
        [fs.AxisSlicer(3), fs.StackUnslicer(axis=3)],
        Halves(),
        Thirds((..., 8)),
    ],
    ids=lambda slicer: type(slicer).__name__,
)
def test_every_slicer_keeps_the_metadata_and_shows_the_model_plain_tensors(slicer, per_call):
    x, seen = batch(), set()
    y = fs.sliced(lambda piece: seen.add(type(piece)) or 2 * piece, slicer, slices_per_call=per_call)(x)
    assert (seen, type(y), y.is_batch) == ({torch.Tensor}, MetaTensor, True)
    close(y, 2 * x)
    for ours, theirs in zip(decollate_batch(y), decollate_batch(x), strict=True):
        same(ours.affine, theirs.affine)
        assert ours.meta["filename_or_obj"] == theirs.meta["filename_or_obj"]
        assert [op["class"] for op in ours.applied_operations] == ["Flip"]


def test_the_result_shares_no_metadata_with_the_input():
    x = scan()
    y = fs.sliced(identity, WINDOWS)(x)
    y.applied_operations[0]["class"] = "Other"
    y.meta["affine"] += 1
    same(x.affine, scan().affine)
    assert x.applied_operations[0]["class"] == "Flip"


def halved(x):
    return torch.nn.functional.avg_pool3d(x, 2)


def cropped(x):
    return x[..., 2:-2, 2:-2, 2:-2]


@pytest.mark.parametrize("make", [scan, batch])
@pytest.mark.parametrize(
    ("model", "slicer"),
    [
        (halved, fs.SlidingSlicer((..., 8, 8, 8), overlap=0.5, scale=0.5)),
        (halved, fs.HaloSlicer((..., 4, 4, 4), 2, align=2, scale=0.5)),
        (cropped, fs.HaloSlicer((..., 4, 4, 4), 2, valid=True)),
        (cropped, fs.HaloSlicer((..., 4, 4, 4), 2, valid=True, pad_mode="edge")),
        (lambda x: halved(cropped(x)), fs.HaloSlicer((..., 4, 4, 4), 2, valid=True, align=2, scale=0.5)),
        (
            lambda x: (x[..., ::2] + x[..., 1::2]) / 2,
            fs.NestedSlicer(fs.AxisSlicer(-3), fs.SlidingSlicer((..., 8, 8), scale=(1, 0.5))),
        ),
        (lambda x: x.mean((-3, -2, -1)), fs.SlidingSlicer((..., 4, 6, 8), (4, 5, 3), unslice_mode="grid")),
    ],
)
def test_the_affine_follows_the_cells(model, slicer, make):
    y = fs.sliced(model, slicer)(holding_positions(make()))
    close(y, positions(y))


def test_an_upscaler_keeps_the_extent_and_each_output_has_its_own_affine():
    def model(x):
        return {
            "same": x,
            "large": [torch.nn.functional.interpolate(x, scale_factor=2)],
            "mean": x.mean(),
            "none": None,
        }

    y = fs.sliced(model, [fs.SlidingSlicer((..., 8, 8, 8), scale={"large": 2}), fs.MeanUnslicer("mean")])(x := batch())
    same(y["same"].affine, x.affine)
    close(torch.nn.functional.avg_pool3d(positions(y["large"][0]), 2), positions(x))
    assert (type(y["mean"]), y["none"]) == (torch.Tensor, None)


@pytest.mark.parametrize("shape", [(1, 16, 20), (2, 3, 16, 20)], ids=["one picture", "a batch made by hand"])
def test_pictures_have_two_spatial_axes(shape):
    def model(x):
        return x[..., [0] * 5, ::2, ::4]

    y = fs.sliced(model, fs.SlidingSlicer((..., 8, 8), scale=(0.5, 0.25)))(MetaTensor(noise(*shape)))
    close(y.affine, [[2, 0, 0, 0.5], [0, 4, 0, 1.5], [0, 0, 1, 0], [0, 0, 0, 1]])


def test_a_picture_as_loaded_has_its_channels_last():
    x = MetaTensor(noise(16, 20, 3), meta={"spatial_shape": np.array([16, 20])})
    y = fs.sliced(lambda x: x[::2, ::4, :1], fs.SlidingSlicer((8, 8, -1), scale=(0.5, 0.25, 1)))(x)
    close(y.affine.diagonal(), [2, 4, 1, 1])


def test_a_thin_volume_is_told_by_its_affine():
    x = holding_positions(scan((1, 4, 16, 20)))
    y = fs.sliced(halved, fs.SlidingSlicer((..., 2, 8, 8), scale=0.5))(x)
    close(y, positions(y))


def test_the_affine_follows_spatial_axes_that_change_places():
    slicer = fs.SlidingSlicer((..., 8, 8), out_axes=(4, 3), scale=(1, 0.5))
    y = fs.sliced(lambda x: ((x[..., ::2] + x[..., 1::2]) / 2).transpose(3, 4), slicer)(holding_positions(batch()))
    close(y, positions(y))


def test_cells_that_no_affine_can_place_are_refused():
    tiled = fs.sliced(lambda x: x.mean((2, 3, 4)), fs.SlidingSlicer((..., 4, 4, 8), unslice_mode="grid"))
    with pytest.raises(fs.SlicingError, match="key 0: the windows on axis 4 are not evenly.*as_tensor"):
        tiled(batch())
    assert tiled(batch().as_tensor()).shape == (2, 1, 3, 4, 3)
    pending = transforms.Flip(1, lazy=True)(scan())
    assert fs.sliced(identity, WINDOWS)(pending).pending_operations
    with pytest.raises(fs.SlicingError, match="lazy transforms pending"):
        fs.sliced(halved, fs.SlidingSlicer((..., 8, 8, 8), scale=0.5))(pending)


def cube_and_its_transforms():
    image = torch.zeros(1, 32, 32, 32)
    image[:, 16:24, 16:24, 16:24] = 1
    before = transforms.Compose([transforms.Spacingd("image", (2.0,) * 3), transforms.DivisiblePadd("image", 4)])
    return before({"image": MetaTensor(image)}), before


OTHER_CELLS = {
    "scale": fs.sliced(halved, fs.SlidingSlicer((..., 8, 8, 8), scale=0.5)),
    "valid": fs.sliced(cropped, fs.HaloSlicer((..., 4, 4, 4), 2, valid=True)),
    "grid": fs.sliced(lambda x: x.mean((-3, -2, -1)), fs.SlidingSlicer((..., 2, 2, 2), unslice_mode="grid")),
}


@pytest.mark.parametrize("is_batched", [False, True])
@pytest.mark.parametrize("name", OTHER_CELLS)
def test_invertd_is_refused_until_the_result_has_the_inputs_cells(name, is_batched):
    data, before = cube_and_its_transforms()
    if is_batched:
        data["pred"] = decollate_batch(OTHER_CELLS[name](list_data_collate([data["image"]] * 2)))[1]
    else:
        data["pred"] = OTHER_CELLS[name](data["image"])
    invert, threshold = transforms.Invertd("pred", before, "image"), transforms.AsDiscreted("pred", threshold=0.2)
    for own in (data, threshold(data), transforms.Activationsd("pred", sigmoid=True)(data), copy.deepcopy(data)):
        with pytest.raises(fs.SlicingError, match="Invertd would misplace 'pred'.*ResampleToMatchd"):
            invert(own)
    with pytest.raises(ValueError, match="empty 'applied_operations'"):
        before.transforms[-1].inverse({"image": data["pred"]})
    placed = invert(transforms.ResampleToMatchd("pred", "image", mode="nearest")(threshold(data)))["pred"]
    assert placed.shape == (1, 32, 32, 32)
    assert (torch.nonzero(placed[0]).float().mean(0) - 19.5).abs().max() <= 1


def test_a_resized_result_is_an_ordinary_metatensor():
    y = OTHER_CELLS["scale"](scan())
    assert (type(y), [op["class"] for op in y.applied_operations]) == (MetaTensor, ["Flip"])
    torch.save(OTHER_CELLS["scale"](MetaTensor(noise(1, 8, 8, 8))), file := io.BytesIO())
    assert b"fe_slicing" not in file.getvalue()
    same(torch.load(io.BytesIO(file.getvalue()), weights_only=True).affine.diagonal(), np.array([2.0, 2, 2, 1]))


@pytest.mark.parametrize(
    ("model", "slicers"),
    [
        (lambda x: x.mean((2, 3, 4)), fs.ConcatSlicer(1)),
        (halved, fs.ConcatSlicer(1)),
        (lambda x: x[..., ::2], fs.AxisSlicer(2)),
        (lambda x: x.sum(0, keepdim=True), WINDOWS),
        (identity, [WINDOWS, fs.MeanUnslicer()]),
        (identity, [fs.FlipSlicer(2), fs.MaxUnslicer()]),
        (MetaTensor, [fs.FlipSlicer(2), fs.ConcatUnslicer()]),
    ],
)
def test_what_lies_nowhere_is_a_plain_tensor(model, slicers):
    assert type(fs.sliced(model, slicers)(batch())) is torch.Tensor


def test_instances_without_their_channel_keep_the_affine():
    ids = fs.sliced(lambda x: (x[:, 0] > 9).int(), [WINDOWS, fs.InstanceUnslicer(batch_axes=0)])(x := batch())
    same(ids.affine, x.affine)


def test_gradients_pass_both_ways():
    x = scan().requires_grad_()
    y = fs.sliced(torch.square, WINDOWS, gradients=True)(x)
    y.sum().backward()
    close(x.grad, 2 * x)
    same(y.affine, x.affine)


def test_a_network_and_merging_by_hand_give_each_key_its_own_metadata():
    data = {"x": scan(), "label": scan(shift=3)}
    windows = fs.SlidingSlicer((..., 8, 8, 8), slice=("x", "label"), unslice=("y", "label"))
    by_hand = [{**piece, "y": piece["x"]} for piece in fs.forward_slicers([windows], data)]
    network = fs.Network([fs.ModelOp(torch.nn.Identity(), "x", "y")], slicers=windows)
    for result in (network.transform(data, "eval"), fs.reverse_slicers([windows], by_hand, data)):
        same(result["y"].affine, data["x"].affine)
        same(result["label"].affine, data["label"].affine)


def test_verify_for_model_and_store_take_one():
    model, x = torch.nn.Conv3d(1, 2, 3, padding=1), batch()
    tiled = fs.sliced(model, fs.HaloSlicer.for_model(model, x, (..., 6, 6, 6)))
    assert tiled.verify(x) < 1e-5
    close(tiled.store(np.empty((2, 2, 12, 16, 20), "float32"), x), model(x))


class Threshold(torch.nn.Module):
    def forward(self, x):
        return torch.cat([50 - x, x - 50], 1)


def ball(tmp_path):
    cells = np.indices((40, 30, 22)) - np.reshape([26, 11, 9], (3, 1, 1, 1))
    is_inside = np.linalg.norm(cells * np.reshape([0.8, 1.5, 2.5], (3, 1, 1, 1)), axis=0) < 9
    nibabel.Nifti1Image(100 * is_inside.astype("int16"), AFFINE).to_filename(path := tmp_path / "liver.nii.gz")
    return path, is_inside


def evaluated(path, inferer, folder):
    before = transforms.Compose(
        [
            transforms.LoadImaged("image", ensure_channel_first=True),
            transforms.Orientationd("image", "RAS", labels=None),
            transforms.Spacingd("image", (0.7, 0.7, 0.7)),
        ]
    )
    after = transforms.Compose(
        [
            transforms.Invertd("pred", before, "image", nearest_interp=False),
            transforms.AsDiscreted("pred", argmax=True),
            transforms.SaveImaged(
                "pred", output_dir=folder, output_postfix="seg", separate_folder=False, print_log=False
            ),
        ]
    )
    loader = DataLoader(Dataset([{"image": path}], before))
    SupervisedEvaluator("cpu", loader, Threshold(), inferer=inferer, postprocessing=after).run()
    return nibabel.load(folder / "liver_seg.nii.gz")


def test_a_nifti_goes_through_an_evaluator_and_lies_over_its_source(tmp_path):
    path, is_inside = ball(tmp_path)
    windows = fs.SlidingSlicer((..., 32, 32, 32), overlap=0.25, unslice_mode="gaussian")
    ours = evaluated(path, fs.Inferer(windows, slices_per_call=4), tmp_path / "ours")
    theirs = evaluated(path, SlidingWindowInferer((32, 32, 32), 4, mode="gaussian"), tmp_path / "theirs")
    same(ours.affine, nibabel.load(path).affine)
    same(ours.get_fdata(), theirs.get_fdata())
    same(ours.get_fdata() == 1, is_inside)


def test_a_half_resolution_result_is_saved_over_its_source(tmp_path):
    path, _ = ball(tmp_path)
    x = transforms.LoadImage(ensure_channel_first=True)(path)
    y = fs.sliced(halved, fs.SlidingSlicer((..., 8, 8, 8), scale=0.5))(x)
    transforms.SaveImage(tmp_path, "half", separate_folder=False, print_log=False)(y)
    images = [nibabel.load(own) for own in (path, tmp_path / "liver_half.nii.gz")]
    close(*(nibabel.affines.apply_affine(own.affine, [[-0.5] * 3, np.subtract(own.shape, 0.5)]) for own in images))
    close(y.meta["pixdim"][1:4], [1.6, 3, 5])
    close(x.meta["pixdim"][1:4], [0.8, 1.5, 2.5])
    both = fs.sliced(halved, fs.SlidingSlicer((..., 8, 8, 8), scale=0.5))(list_data_collate([x, x]))
    close(both.meta["pixdim"][1, 1:4], [1.6, 3, 5])


def test_a_bundle_config_builds_an_inferer():
    windows = {"_target_": "fe_slicing.SlidingSlicer", "window_size": ["...", 8, 8, 8], "overlap": 0.5}
    parser = ConfigParser({"inferer": {"_target_": "fe_slicing.Inferer", "slicers": windows, "slices_per_call": 4}})
    inferer = parser.get_parsed_content("inferer")
    close(inferer(x := batch(), Threshold()), Threshold()(x))
    for other in (fs.from_config(json.loads(json.dumps(inferer.get_config()))), copy.deepcopy(inferer)):
        assert repr(other) == repr(inferer)
        close(other(x, network=torch.abs), x.abs())


def test_an_inferer_trains_in_a_trainer():
    def trained(inferer):
        torch.manual_seed(0)
        model, data = torch.nn.Conv3d(1, 1, 1), DataLoader([{"image": scan(), "label": scan(shift=1)}])
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        SupervisedTrainer("cpu", 2, data, model, optimizer, torch.nn.MSELoss(), inferer=inferer).run()
        return model.weight

    close(trained(fs.Inferer(WINDOWS, gradients=True)), trained(None))


def test_further_arguments_go_whole_unless_they_are_named():
    def model(x, gain, *, bias):
        return x * gain + bias

    x, gain = batch(), torch.full((1, 1, 1), 3.0)
    close(fs.Inferer(WINDOWS)(x, model, gain, bias=1), 3 * x + 1)
    close(fs.Inferer(fs.SlidingSlicer((..., 8), slice=(0, 1), unslice=0))(x, model, x, bias=0), x * x)


def test_an_inferer_checks_joining_once_for_each_network():
    inferer, network = fs.Inferer(WINDOWS, slices_per_call=2), Recorder()
    inferer(batch(), network)
    first = len(network.calls)
    inferer(batch(), network)
    assert len(network.calls) == 2 * first - 3
    close(inferer(batch(), lambda x: -x), -batch())
    close(pickle.loads(pickle.dumps(inferer))(batch(), torch.neg), -batch())


def test_an_inferer_refuses_bad_options_at_once():
    with pytest.raises(TypeError, match="Inferer: .*sw_batch_size is slices_per_call"):
        fs.Inferer(WINDOWS, sw_batch_size=4)
    with pytest.raises(TypeError, match="inputs first"):
        fs.Inferer(WINDOWS)(Threshold(), batch())
