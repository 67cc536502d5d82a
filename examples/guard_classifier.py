"""Guards a torchvision classifier: it answers for what it knows, and flags the rest."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torchvision.models.resnet import BasicBlock, ResNet

import ucl_fast as uf
from ucl_fast.detectors import KNN

torch.manual_seed(0)
digits = load_digits()
order = torch.randperm(len(digits.target))
images = torch.tensor(digits.images, dtype=torch.float32)[order, None].expand(-1, 3, -1, -1) / 16
labels = torch.tensor(digits.target)[order]
train, held_out, test = (labels < 6).nonzero()[:, 0].tensor_split([576, 830])

# This stands in for your trained model, and knows the digits 0 to 5.
model = ResNet(BasicBlock, [1, 1, 1, 1], num_classes=6)
optimiser = torch.optim.SGD(model.parameters(), lr=0.005, momentum=0.9)
for _ in range(5):
    for rows in train.split(64):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimiser.step()
model.eval()

# Fit the detector on the training images, and set its threshold on others.
encoder = nn.Sequential(*list(model.children())[:-1])
detector = KNN(encoder, k=3).fit([(images[train], labels[train])])
guard = uf.calibrate(detector, images[held_out], accept=0.95)

for name, batch in (("known", images[test]), ("novel", images[labels >= 6])):
    decision = guard(batch)
    flagged, p_value = decision.is_novel.float().mean(), decision.p_value.median()
    print(f"{name}: flagged {flagged:.3f}, median p-value {p_value:.3f}")
