"""Plots gallery.jpg, next to this file. The photograph is NASA's, of Eileen Collins."""

from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure
from skimage import data, transform

from jaxrobust import Barrage

photograph = np.float32(transform.resize(data.astronaut(), (224, 224)))
keys = jax.random.split(jax.random.key(0), 1000)
transforms = Barrage().members()
panels = [("original", photograph)]

transform_indices = np.asarray(Barrage(1).chains(keys))[:, 0]
for index, builtin in enumerate(transforms):
    key = keys[np.argmax(transform_indices == index)]
    panels.append((builtin.name, Barrage(1)(key[None], photograph[None])[0]))
for key, k in zip(keys, [3, 3, 3, 5, 5, 5, 10, 10, 10], strict=False):
    panels.append((f"barrage, k = {k}", Barrage(k)(key[None], photograph[None])[0]))

figure = Figure(figsize=(14, 11), layout="constrained")
for axes, (title, image) in zip(figure.subplots(5, 7).flat, panels, strict=True):
    axes.imshow(image)
    axes.set_title(title, fontsize=13)
    axes.set_axis_off()
figure.savefig(Path(__file__).with_suffix(".jpg"), dpi=100, pil_kwargs={"quality": 88})
