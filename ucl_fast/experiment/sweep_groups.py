"""Finds, among any runs, those that repeat one experiment with another class order or seed."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from ucl_fast.experiment.class_order import CLASS_ORDER
from ucl_fast.experiment.own_objects import OWN_OBJECTS
from ucl_fast.experiment.run_folder import TRUE_LABELS
from ucl_fast.experiment.tables import mark_true_labels

_OF_ONE_REPEAT = ("order_seed", CLASS_ORDER, "classes", "seed")


class Repeats(NamedTuple):
    """The names of the runs that each mean takes, and why others are in none."""

    groups: dict[tuple[str, int], list[str]]
    """The keys are a distinct label and the step size."""
    excluded: list[str]
    """This has a sentence for each run that is unfinished, or that another one duplicates."""


def group_repeats(runs: Mapping[str, dict[str, Any]]) -> Repeats:
    """Groups the finished runs whose configs differ in nothing but the class order and the seed."""
    experiments: dict[str, dict[str, str]] = {}
    excluded = []
    for name, results in runs.items():
        config, steps = results["config"], results["steps"]
        if len(steps) < config["tasks"]:
            excluded.append(
                f"{name} is in no mean: it has {len(steps)} of {config['tasks']} tasks."
            )
            continue
        shared = {key: value for key, value in config.items() if key not in _OF_ONE_REPEAT}
        experiment = json.dumps([shared, [step["classes"] for step in steps]], sort_keys=True)
        # The classes' names alone would not do, since several classes may share one.
        repeat = json.dumps([config.get(key) for key in _OF_ONE_REPEAT])
        if (first := experiments.setdefault(experiment, {}).setdefault(repeat, name)) != name:
            excluded.append(f"{name} is in no mean: it is the same run as {first}.")
    members = [[*repeats.values()] for repeats in experiments.values()]
    examples = [runs[names[0]] for names in members]
    groups: dict[tuple[str, int], list[str]] = {}
    for names, results in zip(members, examples, strict=True):
        label, step_size = _make_label(results, examples), results["config"]["step_size"]
        candidates = [label, *(f"{label} #{n}" for n in range(2, len(members) + 1))]
        groups[next(key for c in candidates if (key := (c, step_size)) not in groups)] = names
    return Repeats(groups, excluded)


def _make_label(results: dict[str, Any], others: list[dict[str, Any]]) -> str:
    """Returns the method's name, with the settings that tell this experiment from its rivals."""
    config, configs = results["config"], [other["config"] for other in others]
    same_step = [other for other in configs if other["step_size"] == config["step_size"]]
    same_method = [other for other in configs if other["method"] == config["method"]]
    rivals = {"data": configs, "first_task": same_step, "tasks": same_step}
    hidden = (*_OF_ONE_REPEAT, "step_size", TRUE_LABELS, OWN_OBJECTS)
    settings = [
        f"{key}={value}"
        for key, value in config.items()
        if key not in hidden and not key.endswith("_checksum")
        if not isinstance(value, list | dict)
        if any(other.get(key) != value for other in rivals.get(key, same_method))
    ]
    label = config["method"] + f" ({', '.join(settings)})" * bool(settings)
    is_mixed = len({other.get(TRUE_LABELS) for other in configs}) > 1
    return mark_true_labels(label, results) if is_mixed else label
