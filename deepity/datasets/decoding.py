"""From an image file of any usual kind to RGB pixels of one size."""

from __future__ import annotations

import re
import sys
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from deepity.backends.base import Array

# A file's contents decide its format: ImageNet has a PNG named .JPEG.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
SUFFIXES = {suffix for suffix, name in Image.registered_extensions().items() if name in FORMATS}

# By EXIF orientation. ImageOps.exif_transpose also rewrites the tags, which fails on faulty ones.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_WHITE_IS_ZERO, _SEPARATE_PLANES = 0, 2  # values of two TIFF tags


def decode(path: Path, size: tuple[int, int]) -> Array:
    """The image, scaled until it just covers `size` and cut to it: (3, height, width) in [0, 1]."""
    try:
        # Given a path, Pillow maps a TIFF into memory with the size that it has once it is turned.
        with path.open("rb") as file, Image.open(file, formats=FORMATS) as image:
            image.draft(None, (max(size),) * 2)  # a large JPEG decodes faster at a smaller scale
            deep = _deep_pixels(image, file)
            parts = [_rgb(image)] if deep is None else [Image.fromarray(x) for x in deep]
            turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception as error:  # damage surfaces as many kinds of error
        raise ValueError(
            f"Cannot read the image {path}: {error}. Replace it or remove it."
        ) from error
    parts = parts if turn is None else [part.transpose(turn) for part in parts]
    fitted = [np.asarray(ImageOps.fit(x, size[::-1], Image.Resampling.BILINEAR)) for x in parts]
    if deep is None:
        return np.divide(fitted[0].transpose(2, 0, 1), 255, dtype=np.float32)
    return np.broadcast_to(np.clip(fitted, 0, 1), (3, *size))


def _rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _deep_pixels(image: ImageFile.ImageFile, file: BinaryIO) -> Array | None:
    """For more than 8 bits a channel: one plane or three, from 0 to 1 and laid over white."""
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers, whose range is unknown")
    tags = getattr(image, "tag_v2", {})
    bits = tags.get(ExifTags.Base.BitsPerSample, (0,))[0]
    is_planar = tags.get(ExifTags.Base.PlanarConfiguration) == _SEPARATE_PLANES
    if bits > 8 and is_planar and len(image.getbands()) > 1:
        raise ValueError("its 16-bit colours are in separate planes, which cannot be read whole")
    values = np.asarray(image)[..., None] if image.mode[0] == "I" else _wide_colours(image, file)
    if values is None:
        return None
    most = 2**12 - 1 if bits == 12 else 2**16 - 1
    if values.min() < 0 or values.max() > most:
        raise ValueError(f"its pixels run from {values.min()} to {values.max()}, beyond 16 bits")
    planes = np.divide(values.transpose(2, 0, 1), most, dtype=np.float32, order="C")
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        planes = 1 - planes
    if (clear := image.info.get("transparency")) is not None:
        planes[:, (values == clear).all(axis=2)] = 1
    if image.mode == "CMYK":
        return (1 - planes[:3]) * (1 - planes[3])
    return 1 - (1 - planes[:-1]) * planes[-1] if image.mode == "RGBA" else planes


def _wide_colours(image: ImageFile.ImageFile, file: BinaryIO) -> Array | None:
    """16-bit channels, as (height, width, channels).

    Pillow keeps only the high byte of each. Told that the bytes are in the other order, it keeps
    the low one.
    """
    if not image.tile or image.mode not in ("RGB", "RGBA", "CMYK"):
        return None
    codec, _, offset, arguments = image.tile[0]
    layout, *rest = arguments if isinstance(arguments, tuple) else (arguments,)
    if codec == "ppm" and rest[0] > 255:
        file.seek(offset)
        values = np.frombuffer(file.read(), ">u2", 3 * image.height * image.width)
        return values.reshape(image.height, image.width, 3) * ((2**16 - 1) / rest[0])
    if layout == "LA;16B":  # which has no other order, but is as long as four 8-bit channels
        return _read_as(image, "RGBA").view(">u2")
    if not (wide := re.fullmatch(r"(RGB[AX]?|CMYK);16([BLN])", str(layout))):
        return None
    high = np.asarray(image).astype(np.uint16) << 8
    with Image.open(file, formats=FORMATS) as again:
        return high | _read_as(again, f"{wide[1]};16{_OTHER_BYTE_ORDER[wide[2]]}")


def _read_as(image: Any, layout: str) -> Array:
    image.tile = [
        tile._replace(args=(layout, *tile.args[1:]) if isinstance(tile.args, tuple) else layout)
        for tile in image.tile
    ]
    return np.asarray(image)
