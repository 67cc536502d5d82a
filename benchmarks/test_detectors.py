"""Compares our detectors with pytorch-ood's, in speed and in their AUROC on real data."""

import numpy as np
import pytest
import torch
from peers import optional
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.nn import functional as F

import ucl_fast as uf

pytorch_ood, faiss = optional("pytorch_ood.detector"), optional("faiss")
needs_pytorch_ood = pytest.mark.skipif(pytorch_ood is None, reason="needs pytorch-ood")
GROUP = "Detectors with 100 classes"
ON_LOGITS = ["MaxSoftmax", "EnergyBased", "MaxLogit", "Entropy", "GEN"]
ON_FEATURES = ["KNN", "Mahalanobis", "RMD"]


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[0]))


def agree(ours, peer):
    torch.testing.assert_close(ours, torch.as_tensor(peer).to(ours), rtol=1e-3, atol=2e-4)


@pytest.mark.parametrize("name", ON_LOGITS)
def test_predict_logits(compare, device, name):
    logits = (noise(10_000, 100) * 3).to(device)
    ours, peer = getattr(uf.detectors, name)(None), pytorch_ood and getattr(pytorch_ood, name)(None)
    peers = {"pytorch-ood": peer and (lambda: peer.predict_logits(logits))}
    compare(
        GROUP,
        f"{name}, 10,000 x 100",
        lambda: ours.predict_logits(logits),
        peers,
        agree,
    )


@pytest.mark.parametrize("name", ON_FEATURES)
def test_predict_features(compare, name):
    labels = torch.arange(20_000) % 100
    bank, queries = noise(20_000, 384) + noise(100, 384)[labels], noise(10_000, 384)
    ours = getattr(uf.detectors, name)(None).fit_features(bank, labels)
    peer = pytorch_ood and getattr(pytorch_ood, name)(None).fit_features(bank, labels)
    peers = {"pytorch-ood": peer and (lambda: peer.predict_features(queries))}
    case = f"{name}, 10,000 x 384, 100 classes"
    if name == "KNN":
        case, unit = "KNN, 10,000 x 384, a bank of 20,000, k = 50", F.normalize(bank).numpy()
        peers["faiss"] = faiss and (
            lambda: faiss.knn(F.normalize(queries).numpy(), unit, 50)[0][:, -1] ** 0.5
        )
    compare(GROUP, case, lambda: ours.predict_features(queries), peers, agree)


def compare_aurocs(record, title, encoder, model, train, test, is_novel):
    """Records each detector's AUROC, and asserts that pytorch-ood's is the same."""

    def auroc(library, name, dtype=torch.float32):
        source = (lambda x: encoder(x).to(dtype)) if name in ON_FEATURES else model
        detector = getattr(library, name)(source).to("cpu")
        batches = list(zip(*(part.split(250) for part in train), strict=True))
        torch.set_default_dtype(dtype)  # pytorch-ood makes its scatter matrices in this type.
        try:
            detector.fit(batches)
        finally:
            torch.set_default_dtype(torch.float32)
        with torch.no_grad():
            scores = torch.cat([detector(batch) for batch in test.split(250)])
        return uf.ood_metrics(scores[~is_novel], scores[is_novel]).auroc

    gaps = {}
    for name in [*ON_LOGITS, "ODIN", *ON_FEATURES]:
        ours = auroc(uf.detectors, name)
        gaps[name] = abs(ours - auroc(pytorch_ood, name))
        values = {"Our AUROC": round(ours, 4), "Gap": float(f"{gaps[name]:.0e}")}
        if name in ("Mahalanobis", "RMD") and gaps[name] >= 5e-5:
            # pytorch-ood inverts in float32. If that is inexact, its own code in float64 decides.
            gaps[name] = abs(ours - auroc(pytorch_ood, name, torch.float64))
            values["Gap with pytorch-ood in float64"] = float(f"{gaps[name]:.0e}")
        record(f"AUROC beside pytorch-ood's, on {title}", name, values=values)
    assert max(gaps.values()) < 5e-5, gaps


@needs_pytorch_ood
def test_auroc_on_embeddings(benchmark, record, embeddings):
    x, test = (torch.from_numpy(embeddings[key]).float() for key in ("x_train", "x_test"))
    y = torch.from_numpy(embeddings["y_train"])
    is_novel = torch.from_numpy(embeddings["y_test"] >= 50)
    train = x[y < 50], y[y < 50]
    fitted = benchmark.pedantic(
        LogisticRegression(C=0.01, max_iter=300).fit, [part.numpy() for part in train]
    )
    head = nn.Linear(x.shape[1], 50)
    head.load_state_dict(
        {"weight": torch.tensor(fitted.coef_), "bias": torch.tensor(fitted.intercept_)}
    )
    compare_aurocs(record, "embeddings", nn.Identity(), head, train, test, is_novel)


@needs_pytorch_ood
def test_auroc_on_a_trained_resnet32(benchmark, record, pytestconfig):
    if (path := pytestconfig.getoption("--images")) is None:
        pytest.skip("needs --images")
    data = dict(np.load(path))
    known, tested = data["y_train"] < 10, data["y_test"] < 20
    images, labels = data["x_train"][known], data["y_train"][known]
    learner = uf.Learner(epochs=3, device="cpu")
    benchmark.pedantic(learner.learn, [images, labels])
    x, test = (
        torch.from_numpy(a).permute(0, 3, 1, 2) / 255 for a in (images, data["x_test"][tested])
    )
    is_novel = torch.from_numpy(data["y_test"][tested] >= 10)
    train = x, torch.from_numpy(labels)
    compare_aurocs(record, "a ResNet-32", learner.encoder, learner.model, train, test, is_novel)
