"""Adds pseudo labels, exemplars and distillation to a plain training loop."""

import copy

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import ucl_fast as uf

torch.manual_seed(0)
x, y = map(torch.tensor, load_digits(return_X_y=True))
x = x.float() / 16
x_train, y_train, x_test, y_test = x[::2], y[::2], x[1::2], y[1::2]

encoder = nn.Sequential(nn.Linear(64, 128), nn.ReLU())
model = nn.Sequential(encoder, nn.Linear(128, 10))
memory = uf.ExemplarMemory(200)


def train(inputs: Tensor, targets: Tensor, n_old: int, n_classes: int) -> None:
    teacher = copy.deepcopy(model).eval()
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(20):
        for rows in torch.randperm(len(inputs)).split(64):
            logits = model(inputs[rows])[:, :n_classes]
            if n_old:
                loss = uf.distill_loss(logits, teacher(inputs[rows])[:, :n_old], targets[rows])
            else:
                loss = nn.functional.cross_entropy(logits, targets[rows])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()


for n_old, n_classes in ((0, 6), (6, 8), (8, 10)):
    in_task = (y_train >= n_old) & (y_train < n_classes)
    images = x_train[in_task]
    if n_old:  # Tasks after the first have no labels, so K-means supplies them.
        labels = n_old + uf.kmeans(encoder(images), n_classes - n_old, n_init=10).labels
    else:
        labels = y_train[in_task]
    train(torch.cat([images, memory.images]), torch.cat([labels, memory.labels]), n_old, n_classes)
    memory.add(images, labels, encoder(images))

    seen = y_test < n_classes
    predicted = model(x_test[seen])[:, :n_classes].argmax(1)
    print(f"{n_classes} classes: accuracy {uf.matched_accuracy(predicted, y_test[seen]):.3f}")
