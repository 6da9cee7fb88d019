import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from deepity.datasets import cifar, idx, text


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder that stands in for every publisher's site, over HTTP, with an empty cache."""
    folder = tmp_path / "site"
    folder.mkdir()
    monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path / "cache")
    monkeypatch.delenv("DEEPITY_DATA", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        address = f"http://127.0.0.1:{http.server_port}/"
        monkeypatch.setattr(idx, "MNIST_URL", address + "mnist/")
        monkeypatch.setattr(idx, "FASHION_URL", address + "fashion-mnist/")
        monkeypatch.setattr(cifar, "URL", address)
        monkeypatch.setattr(text, "URL", address)
        yield folder
        http.shutdown()
