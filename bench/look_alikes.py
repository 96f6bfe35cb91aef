"""Draws different pictures that share a template, and so have similar perceptual hashes."""

from collections.abc import Callable
from string import ascii_lowercase

import numpy as np
from PIL import Image, ImageDraw

type PhotoSource = Callable[[int], Image.Image]
"""Returns the RGB photo with an index."""


def make_text(rng: np.random.Generator, length: int) -> str:
    return "".join(rng.choice(list(ascii_lowercase + " " * 5), length))


def draw_screenshot(index: int, get_photo: PhotoSource) -> Image.Image:
    image = Image.new("RGB", (640, 400), "white")
    image.paste((30, 40, 70), (0, 0, 640, 50))
    image.paste((60, 60, 60), (0, 50, 120, 400))
    image.paste(get_photo(index).resize((220, 165)), (200, 100))
    return image


def draw_chat(index: int, get_photo: PhotoSource) -> Image.Image:
    """The photo covers 4% of the image."""
    image = Image.new("RGB", (360, 780), (20, 20, 25))
    for row, top in enumerate(range(20, 700, 170)):
        image.paste((230, 230, 235), (20 + row % 2 * 120, top, 220 + row % 2 * 120, top + 130))
    image.paste(get_photo(index).resize((110, 100)), (30, 375))
    return image


def draw_text_page(index: int, _: PhotoSource) -> Image.Image:
    image, rng = Image.new("RGB", (600, 800), "white"), np.random.default_rng(index)
    for top in range(60, 740, 18):
        ImageDraw.Draw(image).text((60, top), make_text(rng, 90), "black", font_size=13)
    image.paste("white", (540, 0, 600, 800))
    return image


def draw_meme(index: int, get_photo: PhotoSource) -> Image.Image:
    image, caption = get_photo(0).resize((500, 500)), make_text(np.random.default_rng(index), 16).upper()
    ImageDraw.Draw(image).text((250, 450), caption, "white", anchor="mm", font_size=36, stroke_width=2, stroke_fill=0)
    return image


def draw_product(index: int, get_photo: PhotoSource) -> Image.Image:
    """A dark T-shirt on white, with a photo printed on it."""
    image = Image.new("RGB", (400, 400), "white")
    for box in (110, 60, 290, 360), (50, 60, 350, 140):
        image.paste((40, 40, 50), box)
    image.paste(get_photo(index).resize((80, 80)), (160, 130))
    return image


def draw_chart(index: int, _: PhotoSource) -> Image.Image:
    image, values = Image.new("RGB", (640, 480), "white"), np.random.default_rng(index).normal(0, 12, 50).cumsum()
    image.paste((40, 60, 90), (0, 0, 640, 50))
    draw = ImageDraw.Draw(image)
    draw.rectangle((60, 80, 600, 440), outline="black", width=2)
    draw.line(list(zip(range(60, 610, 11), (260 + values).clip(80, 440).tolist(), strict=True)), (31, 119, 180), 2)
    return image


KINDS = {
    "screenshots": draw_screenshot,
    "chats": draw_chat,
    "text pages": draw_text_page,
    "memes": draw_meme,
    "products": draw_product,
    "charts": draw_chart,
}
