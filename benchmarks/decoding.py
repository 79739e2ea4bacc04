"""Stable Diffusion's decoder at 768x768: layerwise beside the whole call and diffusers' own tiling.

It downloads the weights. Errors are in grey levels.
"""

import torch
from diffusers import AutoencoderKL
from skimage import data, transform

import fe_slicing as fs
from benchmarks.layers import compare


def decoders():
    """The latent of a photograph, and three ways to decode it."""
    vae = AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse").eval()
    picture = torch.tensor(transform.resize(data.astronaut(), (768, 768)) * 2 - 1).float().permute(2, 0, 1)[None]
    banded = fs.layerwise(vae.decode, memory="600MB")
    return vae.encode(picture).latent_dist.mean, {
        "whole": lambda latent: vae.decode(latent).sample,
        "diffusers' tiling": lambda latent: vae.tiled_decode(latent).sample,
        "layerwise, 600MB": lambda latent: banded(latent).sample,
    }


if __name__ == "__main__":
    with torch.no_grad():
        latent, ways = decoders()
        compare("768x768", ways, latent, latent[..., :8, :8], "diffusers' tiling", unit=127.5)
