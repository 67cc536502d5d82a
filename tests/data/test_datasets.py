import functools
import hashlib
import http.server
import io
import pickle
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torchvision
from torchvision.datasets import CIFAR100

from ucl_fast.data.datasets import load_dataset


@pytest.fixture
def cifar_server(tmp_path, monkeypatch):
    """Points torchvision at a loopback server, and returns the folder that it serves."""
    served = tmp_path / "served"
    served.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{CIFAR100.filename}"
        monkeypatch.setattr(CIFAR100, "url", url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("UCL_FAST_DATA", str(tmp_path / "cache"))
        yield served
        server.shutdown()


def md5(content):
    return hashlib.md5(content).hexdigest()


def test_cifar100_is_downloaded_once(cifar_server, monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 3072), dtype=np.uint8)
    split = pickle.dumps({"data": pixels, "fine_labels": [1, 0, 1, 0]})
    meta = pickle.dumps({"fine_label_names": ["apple", "bee"]})
    archive = cifar_server / CIFAR100.filename
    with tarfile.open(archive, "w:gz") as tar:
        for name, content in {"train": split, "test": split, "meta": meta}.items():
            entry = tarfile.TarInfo(f"{CIFAR100.base_folder}/{name}")
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    monkeypatch.setattr(CIFAR100, "tgz_md5", md5(archive.read_bytes()))
    monkeypatch.setattr(CIFAR100, "train_list", [["train", md5(split)]])
    monkeypatch.setattr(CIFAR100, "test_list", [["test", md5(split)]])
    monkeypatch.setitem(CIFAR100.meta, "md5", md5(meta))

    downloads, download = [], torchvision.datasets.cifar.download_and_extract_archive

    def slowly(*given, **options):
        downloads.append(time.sleep(0.3))
        download(*given, **options)

    monkeypatch.setattr("torchvision.datasets.cifar.download_and_extract_archive", slowly)
    with ThreadPoolExecutor() as pool:  # as several ranks do
        data, _, _ = pool.map(load_dataset, ["cifar100"] * 3)
    assert len(downloads) == 1
    assert data.class_names == ["apple", "bee"] and data.y_train.tolist() == [1, 0, 1, 0]
    assert (data.x_train[2, 0, 1] == pixels[2, [1, 1025, 2049]]).all()
    archive.unlink()
    assert (load_dataset("cifar100").x_test == data.x_test).all()


@pytest.mark.parametrize("content", [None, b"<html>Sign in to this network</html>"])
def test_a_failed_download_says_what_to_do(cifar_server, content):
    if content:
        (cifar_server / CIFAR100.filename).write_bytes(content)
    with pytest.raises(OSError, match=r"could not download CIFAR-100 .* put cifar-100-python"):
        load_dataset("cifar100")


def test_digits():
    data = load_dataset("digits")
    assert len(data.x_train) + len(data.x_test) == 1797 and data.x_train.max() == 1
    assert data.class_names == list("0123456789")


@pytest.mark.parametrize(
    "save_labels",
    [
        lambda y: y.astype(np.uint8)[:, None],
        lambda y: y * 10.0 + 1,
        lambda y: np.array(list("abcdeé"))[y],
        lambda y: np.array([b"a", b"b", b"c", b"d", b"e", b"f"])[y],
    ],
)
def test_labels_as_people_save_them(shapes, tmp_path, save_labels):
    arrays = {key: save_labels(value) if key[0] == "y" else value for key, value in shapes.items()}
    np.savez_compressed(tmp_path / "my data.npz", **arrays, notes=np.array([{}], dtype=object))
    data = load_dataset(tmp_path / "my data.npz")
    assert (data.y_test == shapes["y_test"]).all() and (data.x_train == shapes["x_train"]).all()


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("x_test", None, "lacks x_test; it holds x_train, y_train, y_test"),
        ("x_test", lambda x: x[:, :4], r"expected \(3, 8, 8\), as in x_train"),
        ("x_train", lambda x: x / 255, "x_train is float64 of shape"),
        ("y_train", lambda y: np.eye(6)[y], r"y_train has shape \(144, 6\)"),
        ("y_train", lambda y: y / 2, "not whole numbers"),
        ("y_train", lambda y: y.astype(object), "cannot be read"),
        ("y_test", lambda y: y.clip(0, 4), "only one has 5"),
    ],
)
def test_a_wrong_array_is_named(shapes, tmp_path, key, change, message):
    arrays = {k: change(v) if k == key else v for k, v in shapes.items() if change or k != key}
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        load_dataset(tmp_path / "data.npz")
