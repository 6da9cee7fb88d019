import tracemalloc

import numpy as np
import pytest
from PIL import Image

import deepity as dp
from deepity.datasets import ImageFolder, Transform
from tests.support.images import SHADES, write_image, write_imagenet

ORANGE, GREY, WHITE = (200, 100, 50), (90, 90, 90), (255, 255, 255)
NOISE = np.random.default_rng(0).integers(256, size=(6, 10, 3), dtype=np.uint8)


def pixels(source):
    return source.read(range(len(source)))[0] * 255


@pytest.mark.parametrize("tiny", [False, True], ids=["ImageNet", "Tiny ImageNet"])
def test_both_layouts_give_each_image_its_class(tiny, tmp_path):
    write_imagenet(tmp_path, tiny)
    train, val = dp.datasets.imagenet(tmp_path, 8, Transform(6, flip=True))
    assert train.classes == val.classes == list(SHADES)
    assert [np.bincount(x.labels).tolist() for x in (train, val)] == [[4, 4, 4], [0, 2, 2]]
    assert val.transform == Transform(6, centre=True)
    for source in (train, val):
        shades = np.array(list(SHADES.values()))[source.labels]
        assert pixels(source).shape == (len(source), 3, 6, 6)
        np.testing.assert_allclose(pixels(source).mean(axis=(2, 3)), shades, atol=3)


@pytest.mark.parametrize(
    ("name", "image", "options", "colour"),
    [
        ("grey.JPEG", Image.new("L", (30, 9), 90), {}, GREY),
        ("cmyk.JPG", Image.new("RGB", (9, 300), ORANGE).convert("CMYK"), {}, ORANGE),
        ("really_a_png.JPEG", Image.new("RGB", (2, 3), ORANGE), {"format": "PNG"}, ORANGE),
        ("clear.PNG", Image.new("RGBA", (9, 9), (*ORANGE, 0)), {}, WHITE),
        ("veiled.png", Image.new("LA", (9, 9), (0, 165)), {}, GREY),
        ("keyed.png", Image.new("P", (9, 9), 0), {"transparency": 0}, WHITE),
        ("deep.png", Image.new("I;16", (9, 9), 90 * 257), {}, GREY),
        ("deep.tif", Image.new("I;16", (9, 9), 90 * 257), {}, GREY),
        ("bits.bmp", Image.new("1", (9, 9), 1), {}, WHITE),
        ("palette.gif", Image.new("RGB", (9, 9), ORANGE), {}, ORANGE),
        ("é 犬.webp", Image.new("RGB", (9, 9), ORANGE), {"lossless": True}, ORANGE),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_kind_of_image_becomes_rgb(name, image, options, colour, tmp_path):
    write_image(tmp_path / "a" / name, image, **options)
    (decoded,) = pixels(ImageFolder(tmp_path, 4))
    np.testing.assert_allclose(decoded.T, np.broadcast_to(colour, (4, 4, 3)), atol=2)


def test_an_oblong_image_is_cut_about_its_centre(tmp_path):
    write_image(tmp_path / "a" / "x.png", Image.fromarray(NOISE))
    (decoded,) = pixels(ImageFolder(tmp_path, (6, 4)))
    np.testing.assert_allclose(decoded, NOISE[:, 3:7].transpose(2, 0, 1), atol=1e-4)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize(
    "stored", [NOISE, NOISE[..., 0], NOISE[..., 0] * np.uint16(257)], ids=["colour", "grey", "deep"]
)
def test_a_photograph_is_turned_upright(stored, suffix, tmp_path):
    x = np.atleast_3d(stored / np.iinfo(stored.dtype).max * 255).transpose(2, 0, 1)
    flips = [x, x[:, :, ::-1], x[:, ::-1, ::-1], x[:, ::-1]]
    turns = [flips[index].swapaxes(1, 2) for index in (0, 3, 2, 1)]
    for orientation, upright in enumerate(flips + turns, 1):
        exif = Image.Exif()
        exif[0x0112] = orientation
        write_image(tmp_path / "a" / f"x.{suffix}", Image.fromarray(stored), exif=exif)
        (decoded,) = pixels(ImageFolder(tmp_path, upright.shape[1:]))
        np.testing.assert_allclose(decoded, np.broadcast_to(upright, decoded.shape), atol=1e-4)


def test_stray_files_are_passed_over(tmp_path):
    write_imagenet(tmp_path, tiny=False)
    before = ImageFolder(tmp_path / "train", 4)
    strays = ["preview.jpg", ".cache/a.jpg", "__MACOSX/n01/a.JPEG", "logs/run.txt"]
    for name in [*strays, "n01/.DS_Store", "n01/._0.JPEG", "n02/Thumbs.db", "n03/0.JPEG.part"]:
        (tmp_path / "train" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "train" / name).write_text("not an image")
    after = ImageFolder(tmp_path / "train", 4)
    assert after.classes == before.classes
    np.testing.assert_array_equal(pixels(after), pixels(before))


@pytest.mark.parametrize("kept", [0, 0.1, 0.9])
def test_a_corrupt_image_is_named(kept, tmp_path):
    write_imagenet(tmp_path, tiny=False)
    path = tmp_path / "train" / "n02" / "broken.JPEG"
    write_image(path, Image.fromarray(np.tile(NOISE, (9, 9, 1))))
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    net = dp.PCN(dp.Flatten(), dp.Linear(48, 3), input_shape=(3, 4, 4), batch_size=2)
    with pytest.raises(ValueError, match=r"Cannot read the image .*n02.broken\.JPEG"):
        net.fit(ImageFolder(tmp_path / "train", 4), progress=False)


def test_floating_point_pixels_are_refused_rather_than_read_as_black(tmp_path):
    write_image(tmp_path / "a" / "x.tif", Image.new("F", (4, 4), 0.5))
    with pytest.raises(ValueError, match=r"x\.tif: its pixels are floating-point"):
        pixels(ImageFolder(tmp_path, 4))


def test_folders_that_cannot_be_labelled_are_refused(tmp_path):
    write_imagenet(tmp_path, tiny=True)
    with pytest.raises(ValueError, match="no labelled images"):
        ImageFolder(tmp_path / "val" / "images", 4)
    with pytest.raises(ValueError, match="unknown class 'n03'"):
        ImageFolder(tmp_path / "val", 4, classes=["n01", "n02"])
    write_image(tmp_path / "val" / "images" / "extra.JPEG", Image.new("L", (4, 4)))
    with pytest.raises(ValueError, match=r"gives no class for .*extra\.JPEG"):
        ImageFolder(tmp_path / "val", 4)


def test_memory_does_not_grow_with_the_images_read(tmp_path):
    write_imagenet(tmp_path, tiny=False)
    source = ImageFolder(tmp_path / "train", 64, workers=1)
    batch_bytes = source.read(range(4))[0].nbytes
    tracemalloc.start()
    read = sum(X.nbytes for X, _ in source.batches([np.arange(4)] * 100, 0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert read == 100 * batch_bytes
    assert peak < 12 * batch_bytes


@pytest.mark.parametrize(
    "retyped",
    [
        lambda text: text.replace("\t", ","),
        lambda text: text.replace("\t", "; "),
        lambda text: text.replace("\t", "   "),
        lambda text: text.replace("n02\t", "n02 \t", 1),
        lambda text: "\ufeffMy images, sorted\n\nfile\tclass\n" + text.replace("\n", "\r\n"),
        lambda text: text.replace("val_", '"images\\val_').replace("JPEG", 'JPEG"'),
        lambda text: text + text,
    ],
)
def test_annotations_are_read_as_people_write_them(retyped, tmp_path):
    write_imagenet(tmp_path, tiny=True)
    before, path = ImageFolder(tmp_path / "val", 4), tmp_path / "val" / "val_annotations.txt"
    path.write_bytes(retyped(path.read_text(encoding="utf-8")).encode())
    after = ImageFolder(tmp_path / "val", 4)
    assert (after.classes, after.labels.tolist()) == (before.classes, before.labels.tolist())
    np.testing.assert_array_equal(pixels(after), pixels(before))


def test_any_kind_of_space_in_a_class_is_one_space(tmp_path):
    for name in "ab":
        write_image(tmp_path / "images" / f"{name}.png", Image.new("L", (4, 4)))
    lines = "a.png\tsea lion\nb.png\tsea\xa0lion\n"
    (tmp_path / "val_annotations.txt").write_text(lines, encoding="utf-8")
    assert ImageFolder(tmp_path, 4).classes == ["sea lion"]


def test_annotations_that_are_unclear_are_refused(tmp_path):
    write_imagenet(tmp_path, tiny=True)
    path = tmp_path / "val" / "val_annotations.txt"
    text = path.read_text(encoding="utf-8")
    path.write_text(text + "val_9.JPEG\tn01\n", encoding="utf-8")
    with pytest.raises(ValueError, match=r"gives 'n02', 'n01' for .*val_9\.JPEG"):
        ImageFolder(tmp_path / "val", 4)
    path.write_text(text, encoding="utf-16")
    with pytest.raises(ValueError, match="not UTF-8"):
        ImageFolder(tmp_path / "val", 4)
