"""Runs a pytorch-ood pipeline with one import changed. It needs `pip install pytorch-ood`."""

import torch
from pytorch_ood.metrics import OODMetrics
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

# Before: from pytorch_ood.detector import KNN, EnergyBased, Mahalanobis
from ucl_fast.detectors import KNN, EnergyBased, Mahalanobis

torch.manual_seed(0)
x, y = map(torch.tensor, load_digits(return_X_y=True))
x, y = x.float() / 16, torch.where(y < 6, y, -1)  # A label below 0 means unknown.
in_train = (torch.arange(len(x)) % 2 == 0) & (y >= 0)
train = DataLoader(TensorDataset(x[in_train], y[in_train]), batch_size=64, shuffle=True)
test = DataLoader(TensorDataset(x[1::2], y[1::2]), batch_size=256)

encoder = nn.Sequential(nn.Linear(64, 64), nn.ReLU())
model = nn.Sequential(encoder, nn.Linear(64, 6))
optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(20):
    for inputs, labels in train:
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimiser.step()

for detector in (EnergyBased(model), KNN(encoder, k=5), Mahalanobis(encoder)):
    detector.fit(train)
    metrics = OODMetrics()
    with torch.no_grad():
        for inputs, labels in test:
            metrics.update(detector(inputs), labels)
    print(f"{type(detector).__name__}: AUROC {metrics.compute()['AUROC']:.4f}")
