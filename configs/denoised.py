r"""Certifies a CIFAR-10 classifier that was never trained under noise, by denoised smoothing.

    jaxrobust certify --config=denoised --workdir=runs/denoised --config.model.run=resnet56.pth \
        --config.weights.mean='(0.485,0.456,0.406)' --config.weights.std='(0.229,0.224,0.225)' \
        --config.data.test=cifar10_test.npz

Expected result: Carlini et al. (ICLR 2023) publish 79.3% at this ℓ₂ radius, with a larger diffusion
model, a ViT and 100,000 samples for each image. docs/denoising.md is the guide.
"""

from ml_collections import ConfigDict

from jaxrobust.configs.base import make_base_config


def get_config() -> ConfigDict:
    config = make_base_config()
    config.data.every = 20
    config.model.denoiser = "hf://google/ddpm-cifar10-32"
    config.smoothing.pixel = 0.25
    config.threat.l2 = 0.25
    return config
