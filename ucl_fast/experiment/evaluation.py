"""New detectors on a finished run."""

import os
from collections.abc import Mapping
from typing import Any

from ucl_fast.experiment.results import (
    Detectors,
    average_steps,
    describe_detectors,
    name_detectors,
    ood_by_detector,
)
from ucl_fast.experiment.run_folder import RunFolder
from ucl_fast.learner.novelty import prepared, reads_outputs
from ucl_fast.store.files import sealed


def evaluate(run_folder: str | os.PathLike[str], detectors: Detectors) -> dict[str, Any]:
    """The run's results with these detectors in place of its own. The folder is not changed.

    They get each step's stored logits or features, whatever model they were made with. Those that
    need fitting are fitted anew at each step, on the exemplars and that task's images, with the
    learner's own labels.

    Args:
        detectors: Names or objects, in a list or a dict. One that needs the images, as ODIN does,
            can be given only by a name that the run had.
    """
    folder, named = RunFolder(run_folder), name_detectors(detectors)
    results = folder.read_results()
    described, theirs = describe_detectors(named), results["config"]["detectors"]
    stored = [name for name, detector in named.items() if not reads_outputs(detector, None)]
    for name in stored:
        by_name = (
            isinstance(detectors[name], str)
            if isinstance(detectors, Mapping)
            else name in detectors
        )
        if not by_name or described[name] != theirs.get(name):
            raise ValueError(
                f"{name} needs the model and the images, which a run folder does not keep; give "
                "it to the run itself"
            )
    for index, step in enumerate(results["steps"]):
        if step["ood"] is None:
            continue
        record = folder.read_step(index)
        scores = {
            name: record.scores[name]
            if name in stored
            else prepared(detector, record.knowledge, refit=True)(record.outputs)
            for name, detector in named.items()
        }
        step["ood"] = ood_by_detector(scores, record.is_novel)
    results["config"]["detectors"] = described
    return sealed(results | {"average": average_steps(results["steps"])})
