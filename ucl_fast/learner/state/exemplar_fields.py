"""The extra values that a method stores with each exemplar, such as its logits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ucl_fast.learner.state.ledger import KeyIndex, Ledger
from ucl_fast.store.tensors import add_prefix, select_prefix


def _no_ids() -> np.ndarray:
    return np.empty(0, np.int64)


@dataclass(frozen=True, kw_only=True, eq=False)
class ExemplarFields:
    """Tensors on the CPU with one row for each exemplar that has fields."""

    keys: np.ndarray = field(default_factory=_no_ids)
    """The exemplars' ids."""
    labels: np.ndarray = field(default_factory=_no_ids)
    """The class that each exemplar was in when its fields were computed."""
    classes: tuple[int, ...] = ()
    """The class of each logit, when the latest fields were computed."""
    values: Mapping[str, Tensor] = field(default_factory=dict)

    def still_valid(self, ledger: Ledger, classes: Sequence[int]) -> "ExemplarFields":
        """Returns the fields of the rows that are still exemplars of the same class.

        Fields may be laid out by logit, so none is valid once a logit has been removed.
        """
        if not self.values or tuple(classes[: len(self.classes)]) != self.classes:
            return NO_FIELDS
        places = ledger.find(self.keys)
        is_exemplar = (places >= 0) & (np.append(ledger.ranks, -1)[places] >= 0)
        stays = is_exemplar & (ledger.labels_of(self.keys) == self.labels)
        return ExemplarFields(
            keys=self.keys[stays],
            labels=self.labels[stays],
            classes=self.classes,
            values={name: rows[torch.from_numpy(stays)] for name, rows in self.values.items()},
        )

    def extended(
        self,
        keys: np.ndarray,
        labels: np.ndarray,
        classes: Sequence[int],
        values: Mapping[str, Tensor],
    ) -> "ExemplarFields":
        """Returns these fields with those of more exemplars. Narrower rows are padded with zeros.

        Raises:
            ValueError: The new fields have other names than the old, or not one row an exemplar.
        """
        if self.values and values.keys() != self.values.keys():
            raise ValueError(
                f"exemplar_fields returned {sorted(values)}; expected {sorted(self.values)}, as "
                "for the earlier exemplars"
            )
        joined = {}
        for name, rows in values.items():
            if not isinstance(rows, Tensor) or rows.shape[:1] != keys.shape:
                raise ValueError(
                    f"exemplar_fields returned {getattr(rows, 'shape', type(rows).__name__)} for "
                    f"{name!r}; expected a tensor with a row for each of the {len(keys)} exemplars"
                )
            new = rows.detach().cpu()
            joined[name] = _padded_cat(self.values.get(name, new[:0]), new)
        if not joined:
            return self
        return ExemplarFields(
            keys=np.concatenate([self.keys, keys]),
            labels=np.concatenate([self.labels, labels]),
            classes=tuple(classes),
            values=joined,
        )

    def of_rows(self, keys: np.ndarray, is_exemplar: np.ndarray) -> dict[str, Tensor]:
        """Returns the fields of these rows, with zeros for those that are no exemplars."""
        places = torch.from_numpy(np.where(is_exemplar, KeyIndex(self.keys)(keys), -1))
        return {
            name: torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])[places]
            for name, rows in self.values.items()
        }

    def to_tensors(self) -> dict[str, Tensor]:
        """Returns what `from_tensors` reads. It is empty if there are no fields."""
        if not self.values:
            return {}
        return {
            "keys": torch.from_numpy(self.keys),
            "labels": torch.from_numpy(self.labels),
            "classes": torch.tensor(self.classes),
            **add_prefix(self.values, "values"),
        }

    @staticmethod
    def from_tensors(tensors: Mapping[str, Tensor]) -> "ExemplarFields":
        """Returns the fields that `to_tensors` stored."""
        if not tensors:
            return NO_FIELDS
        return ExemplarFields(
            keys=tensors["keys"].numpy(),
            labels=tensors["labels"].numpy(),
            classes=tuple(tensors["classes"].tolist()),
            values=select_prefix(tensors, "values"),
        )


NO_FIELDS = ExemplarFields()


def _padded_cat(old: Tensor, new: Tensor) -> Tensor:
    """Concatenates rows, each padded with zeros to the larger size on every other axis."""
    sizes = map(max, zip(old.shape[1:], new.shape[1:], strict=True))
    joined = new.new_zeros(len(old) + len(new), *sizes)
    for rows, part in ((joined[: len(old)], old), (joined[len(old) :], new)):
        rows[tuple(map(slice, part.shape))] = part
    return joined
