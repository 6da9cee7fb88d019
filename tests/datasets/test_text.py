import hashlib

import numpy as np
import pytest

import deepity as dp
from deepity.datasets import TextWindows, text

TEXT = "to be, or not to be: é"


@pytest.mark.parametrize(("length", "stride"), [(4, None), (7, None), (5, 1), (3, 8), (21, 2)])
def test_every_window_that_fits_has_the_next_tokens_for_targets(length, stride):
    windows = TextWindows(TEXT, length, stride)
    starts = range(0, len(TEXT) - length, stride or length)
    X, Y = windows.read(range(len(windows)))
    assert [*map(windows.decode, X)] == [TEXT[i : i + length] for i in starts]
    assert [*map(windows.decode, Y)] == [TEXT[i + 1 : i + 1 + length] for i in starts]
    assert X.dtype == Y.dtype == np.int64


def test_words_and_a_tokenisers_numbers():
    words = TextWindows(TEXT.split(), 2)
    assert words.decode(words.read([1])[0][0], " ") == "or not"
    numbers = TextWindows(words.tokens.astype(np.uint16), 2)
    np.testing.assert_array_equal(numbers.read([0, 2]), words.read([0, 2]))
    assert TextWindows("abab", 2, vocabulary="cba").read([0])[0].tolist() == [[2, 1]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: TextWindows("abc", 3), "need 4, but the text has 3"),
        (lambda: TextWindows("abc", 1, vocabulary="ab"), "vocabulary lacks 'c'"),
        (lambda: TextWindows("abc", 1, vocabulary="abca"), "'a' more than once"),
        (lambda: TextWindows([0.5, 1.0], 1), "one row of whole numbers"),
        (lambda: TextWindows(b"abc", 1), r"read_text\(\)"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_language_model_is_scored_by_token_in_the_training_vocabulary():
    train, held_out = TextWindows(TEXT, 4), TextWindows("not to be too", 4)
    width = len(train.vocabulary)
    net = dp.PCN(dp.Embedding(width, 6), dp.Linear(6, width), input_shape=4, fuse=False)
    net.configure(seed=0, use_cross_entropy=True, learning_rate=0.1)
    history = net.fit(train, epochs=5, validation=held_out, progress=False)
    tokens = train.encode("not to be too")
    chances = net.predict(tokens[:-1].reshape(3, 4)).reshape(12, width)
    np.testing.assert_array_equal(net.predict(held_out).reshape(12, width), chances)
    perplexity = np.exp(-np.log(chances[range(12), tokens[1:]]).mean())
    assert history["val_perplexity"][-1] == pytest.approx(perplexity, rel=1e-5)
    assert history["val_accuracy"][-1] == pytest.approx(np.mean(chances.argmax(1) == tokens[1:]))


def test_shakespeare_is_downloaded_checked_and_split(site, monkeypatch):
    contents = b"Exeunt.\n" * 25
    (site / "input.txt").write_bytes(contents)
    monkeypatch.setattr(text, "CHECKSUM", hashlib.md5(contents).hexdigest())
    parts = dp.datasets.tiny_shakespeare()
    assert ([*map(len, parts)], "".join(parts)) == ([180, 10, 10], contents.decode())
    (site / "input.txt").write_bytes(contents.replace(b"\n", b"\r\n"))
    assert dp.datasets.tiny_shakespeare(site) == parts
    (site / "input.txt").write_bytes(contents[1:])
    with pytest.raises(ValueError, match="damaged"):
        dp.datasets.tiny_shakespeare(site)
