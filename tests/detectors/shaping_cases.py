"""Provides a small convolutional network for the detectors that change activations."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.backbone = nn.Sequential(nn.Conv2d(3, 40, 3, stride=2), nn.ReLU())
            self.fc = nn.Linear(40, 6)
        self.pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())

    def maps(self, x):
        return self.backbone(x)

    def features(self, x):
        return self.pool(self.maps(x))

    def rest(self, maps):
        return self.fc(self.pool(maps))

    def forward(self, x):
        return self.fc(self.features(x))


def images(seed, n=30):
    return 3 * torch.randn(n, 3, 9, 9, generator=torch.Generator().manual_seed(seed))
