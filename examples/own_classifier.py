"""Finds new classes around a trained classifier, whose answers and class names stay."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

import ucl_fast as uf

x, y = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split(x / 16, y, test_size=0.25, random_state=0)
x, batch, y, _ = train_test_split(x, y, test_size=0.5, random_state=0)

# This stands in for your trained model, and knows the digits 0 to 6. Pixels serve as embeddings.
names = ["zero", "one", "two", "three", "four", "five", "six"]
model = LogisticRegression(max_iter=1000).fit(x[y < 7], y[y < 7])

learner = uf.Learner(classifier=model.predict_proba, class_names=names, backbone=None)
learner.learn(x[y < 7])  # The classifier labels these rows.
found = learner.observe(batch)  # The batch has all ten digits, with no labels.

answers = learner.predict(x_test)
same = np.mean(answers[y_test < 7] == model.predict(x_test[y_test < 7]))
found_share = np.isin(answers[y_test >= 7], found.new_classes).mean()
print(f"classes: {learner.names}, and the new {found.new_classes}")
print(f"known digits that keep the classifier's answer: {same:.3f}")
print(f"new digits that get a new class: {found_share:.3f}")
