"""Images for tests."""

import base64
import io

import numpy as np
import PIL.Image


def picture(seed=0, width=40, height=30):
    """Blocks of random colours, which survive being scaled down."""
    blocks = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return PIL.Image.fromarray(blocks).resize((width, height), PIL.Image.Resampling.NEAREST)


def file_of(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def png(seed=0, width=40, height=30):
    return file_of(picture(seed, width, height))


def data_url(seed=0, width=40, height=30):
    return "data:image/png;base64," + base64.b64encode(png(seed, width, height)).decode()


def image_part(seed=0, width=40, height=30):
    return {"type": "image_url", "image_url": {"url": data_url(seed, width, height)}}
