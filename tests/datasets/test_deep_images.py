"""Images of more than 8 bits keep every level. Pillow cannot write most, so they are built here."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from deepity.datasets import ImageFolder

MOST = 2**16 - 1
VALUES = np.random.default_rng(0).integers(2**16, size=(5, 7, 4))


def png(values, clear=None):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + zlib.crc32(kind + body).to_bytes(4)

    height, width, channels = values.shape
    header = struct.pack(">IIBB3x", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels])
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    key = b"" if clear is None else chunk(b"tRNS", clear.astype(">u2").tobytes())
    chunks = chunk(b"IHDR", header), key, chunk(b"IDAT", zlib.compress(rows)), chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def tiff(values, order="<", deflated=False, colours=2, planes=1):
    height, width, channels = values.shape
    strip = values.astype(order + "u2").tobytes()
    strip = zlib.compress(strip) if deflated else strip
    tags = {256: width, 257: height, 258: 16, 259: 8 if deflated else 1, 262: colours, 273: 8}
    tags |= {277: channels, 278: height, 279: len(strip), 284: planes}
    entries = b"".join(struct.pack(order + "HHIH2x", tag, 3, 1, x) for tag, x in tags.items())
    head = (b"II" if order == "<" else b"MM") + struct.pack(order + "HI", 42, 8 + len(strip))
    return head + strip + struct.pack(order + "H", len(tags)) + entries + bytes(4)


def over_white(values):
    colour, alpha = values[..., :-1], values[..., -1:] / MOST
    return colour * alpha + MOST * (1 - alpha)


def keyed(values):
    return np.where((values == values[0, 0]).all(axis=2, keepdims=True), MOST, values)


GREY, RGB = VALUES[..., :1], VALUES[..., :3]
CASES = {
    "grey.png": (png(GREY), GREY),
    "veiled.png": (png(VALUES[..., :2]), over_white(VALUES[..., :2])),
    "colour.png": (png(RGB), RGB),
    "alpha.png": (png(VALUES), over_white(VALUES)),
    "keyed grey.png": (png(GREY, GREY[0, 0]), keyed(GREY)),
    "keyed colour.png": (png(RGB, RGB[0, 0]), keyed(RGB)),
    "grey.tif": (tiff(GREY, ">", colours=1), GREY),
    "negative.tif": (tiff(GREY, colours=0), MOST - GREY),
    "little.tif": (tiff(RGB), RGB),
    "big.tif": (tiff(RGB, ">"), RGB),
    "deflated.tif": (tiff(RGB, ">", deflated=True), RGB),
    "cmyk.tif": (tiff(VALUES, colours=5), (MOST - RGB) * (1 - VALUES[..., 3:] / MOST)),
    "grey.pgm": (b"P5 7 5 65535\n" + GREY.astype(">u2").tobytes(), GREY),
    "colour.ppm": (b"P6 7 5 4095\n" + (RGB >> 4).astype(">u2").tobytes(), (RGB >> 4) * MOST / 4095),
}


def decoded(folder, name, contents, size=(5, 7)):
    (folder / "a").mkdir(exist_ok=True)
    (folder / "a" / name).write_bytes(contents)
    return ImageFolder(folder, size).read([0])[0][0]


@pytest.mark.parametrize("name", CASES)
def test_every_level_is_kept(name, tmp_path):
    contents, expected = CASES[name]
    pixels = decoded(tmp_path, name, contents).transpose(1, 2, 0)
    np.testing.assert_allclose(pixels * MOST, np.broadcast_to(expected, (5, 7, 3)), atol=0.02)


def test_a_ramp_keeps_its_levels_when_it_is_scaled(tmp_path):
    ramp = np.tile(np.arange(4096), (8, 1))[..., None]
    assert len(np.unique(decoded(tmp_path, "x.png", png(ramp), (2, 1024)))) == 1024


def test_what_cannot_be_read_whole_is_refused(tmp_path):
    with pytest.raises(ValueError, match="separate planes"):
        decoded(tmp_path, "x.tif", tiff(RGB, planes=2))
    for value in (-5, 70_000):
        Image.new("I", (4, 4), value).save(tmp_path / "a" / "x.tif")
        with pytest.raises(ValueError, match=f"run from {value} to {value}, beyond 16 bits"):
            ImageFolder(tmp_path, 4).read([0])
