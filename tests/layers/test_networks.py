"""Real networks, against their whole calls."""

import pytest
import torch
import torch.nn.functional as F
from monai.networks import nets
from torch import nn

import fe_slicing as fs
from tests.layers.support import Module, equal, passes_in, plan_of, randn, ready


def audio_network():
    """Dilated gated layers between an encoder and a decoder that change the rate by 5 and 3."""

    def forward(x, first, second, norm, *others):
        *gates, up, last = others
        y = skip = first(x.unsqueeze(1)).relu()
        y = norm(second(y))
        for gate in gates:
            y = y + F.glu(gate(F.pad(y, (2 * gate.dilation[0], 0))), 1)
        return last(up(y) + skip).squeeze(1).tanh()

    gates = [nn.Conv1d(8, 16, 3, dilation=rate) for rate in (1, 4, 16, 64)]
    down = nn.Conv1d(1, 8, 9, 5, 2), nn.Conv1d(8, 8, 3, 3), nn.GroupNorm(1, 8)
    return Module(forward, *down, *gates, nn.ConvTranspose1d(8, 8, 3, 3), nn.ConvTranspose1d(8, 1, 9, 5, 2))


# Each has the shape of its input, and the lengths to which the model needs that padded.
NETWORKS = {
    "UNet": (lambda: nets.UNet(3, 1, 2, (4, 8, 16), (2, 2), num_res_units=2), (1, 1, 45, 30, 27), (48, 32, 28)),
    "UNet with batch norm": (
        lambda: nets.UNet(2, 1, 2, (8, 8, 16, 16), (2, 2, 2), norm="batch"),
        (2, 1, 131, 150),
        (136, 152),
    ),
    "BasicUNet": (lambda: nets.BasicUNet(3, 1, 2, (4, 4, 8, 8, 8, 4)), (1, 1, 49, 37, 35), (49, 37, 35)),
    "DynUNet": (
        lambda: nets.DynUNet(3, 1, 2, [3] * 3, [1, (2, 2, 1), 2], [(2, 2, 1), 2], [4, 8, 8], res_block=True),
        (2, 1, 37, 30, 13),
        (40, 32, 14),
    ),
    "SegResNet": (
        lambda: nets.SegResNet(3, 8, 1, 2, blocks_down=(1, 1, 2), blocks_up=(1, 1)),
        (1, 1, 41, 23, 26),
        (44, 24, 28),
    ),
    "AttentionUnet": (lambda: nets.AttentionUnet(3, 1, 2, (4, 8, 8), (2, 2)), (1, 1, 43, 32, 21), (44, 32, 24)),
    "VNet": (lambda: nets.VNet(2, 1, 2), (1, 1, 101, 59), (112, 64)),
    "FlexibleUNet": (lambda: nets.FlexibleUNet(1, 2, "efficientnet-b0"), (1, 1, 130, 90), (130, 90)),
    "audio": (audio_network, (2, 20_016), (20_025,)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_equals_its_whole_call_at_an_odd_size_and_a_small_budget(name):
    make, shape, lengths = NETWORKS[name]
    model, x, rank = ready(make()), randn(*shape), len(lengths)
    widths = [width for length, old in zip(lengths[::-1], shape[::-1], strict=False) for width in (0, length - old)]
    expected = model(F.pad(x, widths))[(..., *map(slice, shape[-rank:]))]
    assert passes_in(plan_of(model, x, memory="1500kB"))
    for memory in ("2GB", "1500kB"):
        equal(fs.layerwise(model, memory=memory)(x), expected)


def test_vnet_in_three_dimensions():
    model, x = ready(nets.VNet(3, 1, 2)), randn(1, 1, 32, 16, 16)
    equal(fs.layerwise(model, memory="12MB")(x), model(x))


def test_the_decoder_of_an_autoencoder_with_attention():
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    vae, latent = ready(AutoencoderKL(**blocks, block_out_channels=(8, 16, 16), norm_num_groups=4)), randn(1, 4, 23, 18)
    result, expected = fs.layerwise(vae.decode, memory="600kB")(latent), vae.decode(latent)
    assert type(result) is type(expected)
    equal(result.sample, expected.sample)
    equal(fs.layerwise(vae.decode, memory="600kB")(latent, return_dict=False), (expected.sample,))


@pytest.mark.models
@pytest.mark.filterwarnings("ignore:The `local_dir_use_symlinks` argument")
def test_stable_diffusions_decoder():
    from diffusers import AutoencoderKL

    vae, latent = AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse").eval(), torch.randn(1, 4, 40, 33)
    with torch.no_grad():
        equal(fs.layerwise(vae.decode, memory="80MB")(latent).sample, vae.decode(latent).sample, 0.05 / 127.5)
