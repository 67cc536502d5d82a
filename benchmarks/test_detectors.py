"""Our detectors beside pytorch-ood's: their speed, and their AUROC on real data."""

import numpy as np
import pytest
import torch
from peers import optional
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.nn import functional as F

import ucl_fast as uf

theirs, faiss = optional("pytorch_ood.detector"), optional("faiss")
ON_LOGITS = ["MaxSoftmax", "EnergyBased", "MaxLogit", "Entropy", "GEN"]
ON_FEATURES = ["KNN", "Mahalanobis", "RMD"]


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[0]))


def agree(ours, peer):
    torch.testing.assert_close(ours, torch.as_tensor(peer).to(ours), rtol=1e-3, atol=2e-4)


@pytest.mark.parametrize("name", ON_LOGITS)
def test_predict_logits(compare, device, name):
    logits = (noise(10_000, 100) * 3).to(device)
    ours, peer = getattr(uf.detectors, name)(None), theirs and getattr(theirs, name)(None)
    peers = {"pytorch-ood": peer and (lambda: peer.predict_logits(logits))}
    compare(
        f"Detectors, {device}",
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
    peer = theirs and getattr(theirs, name)(None).fit_features(bank, labels)
    peers = {"pytorch-ood": peer and (lambda: peer.predict_features(queries))}
    case = f"{name}, 10,000 x 384, 100 classes"
    if name == "KNN":
        case, unit = "KNN, 10,000 x 384, a bank of 20,000, k = 50", F.normalize(bank).numpy()
        peers["faiss"] = faiss and (
            lambda: faiss.knn(F.normalize(queries).numpy(), unit, 50)[0][:, -1] ** 0.5
        )
    compare("Detectors, cpu", case, lambda: ours.predict_features(queries), peers, agree)


def same_aurocs(note, title, encoder, model, train, test, is_novel):
    if theirs is None:
        note(f"AUROC on {title}: pytorch-ood MISSING.")
        return

    def auroc(library, name, dtype=torch.float32):
        source = (lambda x: encoder(x).to(dtype)) if name in ON_FEATURES else model
        detector = getattr(library, name)(source).to("cpu")
        batches = list(zip(*(part.split(250) for part in train), strict=True))
        torch.set_default_dtype(dtype)  # which pytorch-ood makes its scatter matrices in
        try:
            detector.fit(batches)
        finally:
            torch.set_default_dtype(torch.float32)
        with torch.no_grad():
            scores = torch.cat([detector(batch) for batch in test.split(250)])
        return uf.ood_metrics(scores[~is_novel], scores[is_novel]).auroc

    ours = {name: auroc(uf.detectors, name) for name in [*ON_LOGITS, "ODIN", *ON_FEATURES]}
    gaps = {name: abs(value - auroc(theirs, name)) for name, value in ours.items()}
    listed = ", ".join(f"{name} {ours[name]:.4f} ({gaps[name]:.0e})" for name in ours)
    # pytorch-ood inverts in float32. Where that is off, its own code in float64 is the judge.
    for name in ("Mahalanobis", "RMD"):
        if gaps[name] >= 5e-5:
            gaps[name] = abs(ours[name] - auroc(theirs, name, torch.float64))
            listed += f"; with pytorch-ood's {name} in float64, {gaps[name]:.0e}"
    note(f"AUROC on {title}, with its distance from pytorch-ood's: {listed}.")
    assert max(gaps.values()) < 5e-5, gaps


def test_auroc_on_embeddings(benchmark, note, embeddings):
    x, test = (torch.from_numpy(embeddings[key]).float() for key in ("x_train", "x_test"))
    y, is_novel = (
        torch.from_numpy(embeddings["y_train"]),
        torch.from_numpy(embeddings["y_test"] >= 50),
    )
    train = x[y < 50], y[y < 50]
    fitted = benchmark.pedantic(
        LogisticRegression(C=0.01, max_iter=300).fit, [part.numpy() for part in train]
    )
    head = nn.Linear(x.shape[1], 50)
    head.load_state_dict(
        {"weight": torch.tensor(fitted.coef_), "bias": torch.tensor(fitted.intercept_)}
    )
    same_aurocs(
        note, "embeddings, 50 classes against 50", nn.Identity(), head, train, test, is_novel
    )


def test_auroc_on_a_trained_resnet32(benchmark, note, pytestconfig):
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
    title = "a ResNet-32 after 3 epochs, 10 classes against 10"
    same_aurocs(
        note, title, learner.encoder, learner.model, (x, torch.from_numpy(labels)), test, is_novel
    )
