"""Rebuild the embedded sample: free photographs and a generator's reconstructions of them.

    pip install ".[synth]" scikit-image && python scripts/make_sample.py

Both classes are stored losslessly and show the same scenes, so only the decoder's trace separates them.
"""

from pathlib import Path

import numpy as np
import skimage.data
import torch
from PIL import Image

from fastdet.synth.autoencoder import Autoencoder
from fastdet.synth.options import SynthOptions

OUT = Path(__file__).parents[1] / "fastdet" / "sample" / "photos"

PHOTOS = {
    "train": ["astronaut", "coffee", "hubble_deep_field", "retina", "brick", "grass"],
    "val": ["chelsea", "camera"],
    "test": ["rocket", "gravel"],
}
# These come as JPEGs. Shrinking erases the block grid, which only the real class would carry.
SHRINK = {"hubble_deep_field": 2, "retina": 3, "rocket": 2}


def load_photo(name: str) -> Image.Image:
    photo = Image.fromarray(getattr(skimage.data, name)())
    if factor := SHRINK.get(name):
        photo = photo.resize((photo.width // factor, photo.height // factor), Image.Resampling.LANCZOS)
    return photo.crop((0, 0, photo.width // 8 * 8, photo.height // 8 * 8))  # the autoencoder's stride


def main() -> None:
    autoencoder = Autoencoder(SynthOptions.autoencoder[0], torch.device("cpu"))
    for split, names in PHOTOS.items():
        for name in names:
            photo = load_photo(name)
            (fake,) = autoencoder([np.array(photo.convert("RGB"))])
            for label, image in ("real", photo), ("fake", Image.fromarray(fake).convert(photo.mode)):
                path = OUT / split / label / f"{name}.webp"
                path.parent.mkdir(parents=True, exist_ok=True)
                image.save(path, lossless=True, quality=100, method=6)
                print(path.relative_to(OUT), image.size)


if __name__ == "__main__":
    main()
