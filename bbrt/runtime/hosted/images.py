"""Image decoding through Pillow. An image's size is known only once it is decoded, so that takes two instructions."""

from __future__ import annotations

import io

import numpy as np

from bbrt.errors import RunError

__all__ = ["decode", "pixels"]

FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")  # ONNX's list; Pillow's other decoders stay shut


def decode(stream: np.ndarray, *, pixel_format: str) -> tuple[np.ndarray, np.ndarray]:
    """The image as an object, and its height and width. What cannot be decoded is an empty image, as ONNX says."""
    try:
        from PIL import Image
    except ImportError:
        raise RunError("decoding images needs Pillow: pip install 'bbrt[images]'") from None
    is_gray = pixel_format == "Grayscale"
    try:
        with Image.open(io.BytesIO(stream.tobytes()), formats=FORMATS) as file:
            image = np.atleast_3d(np.asarray(file.convert("L" if is_gray else "RGB")))
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError):
        image = np.empty((0, 0, 1 if is_gray else 3), np.uint8)
    return image[..., ::-1] if pixel_format == "BGR" else image, np.array(image.shape[:2], np.int64)


def pixels(image: np.ndarray) -> tuple[np.ndarray]:
    return (image,)
