"""Makes our detectors and errors count as pytorch-ood's, without importing that library."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

_API = "pytorch_ood.api"
_Method = TypeVar("_Method", bound=Callable[..., Any])


class NotFittedError(RuntimeError):
    """A detector was asked for scores before `fit`."""


class NoModelError(ValueError):
    """A detector that was made with no model was given raw inputs."""


def register(cls: type, base_name: str) -> None:
    """Registers `cls` under one of pytorch-ood's abstract classes, if the user has loaded them."""
    if (base := getattr(sys.modules.get(_API), base_name, None)) is not None:
        base.register(cls)


def not_fitted_error(detector: object) -> Exception:
    """Returns the error for a detector that was asked for scores before fitting."""
    message = f"{type(detector).__name__} is not fitted; call fit or fit_features first"
    return _make_error(NotFittedError, "RequiresFittingException", message)


def no_model_error(detector: object) -> Exception:
    """Returns the error for a detector that was given inputs and has no model."""
    message = f"{type(detector).__name__} has no model; give it one, or pass logits or features"
    return _make_error(NoModelError, "ModelNotSetException", message)


def no_head_error(detector: object, missing: str = "head") -> Exception:
    """Returns the error for a detector that lacks its last layer, which it calls `missing`."""
    message = (
        f"{type(detector).__name__} has no {missing}; give that, or set `head` to the last layer"
    )
    return _make_error(NoModelError, "ModelNotSetException", message)


def _make_error(ours: Any, their_name: str, message: str) -> Exception:
    """Returns an error of the class `ours` that a handler written for pytorch-ood also catches."""
    theirs = getattr(sys.modules.get(_API), their_name, None)
    return (ours if theirs is None else _joint_error_class(ours, theirs))(message)


@functools.cache
def _joint_error_class(ours: type[Exception], theirs: type[Exception]) -> type[Exception]:
    """Returns a subclass of both errors, whose instances are pickled as ours."""

    def reduce(error: Exception) -> tuple[Any, ...]:
        return ours, error.args

    return type(ours.__name__, (ours, theirs), {"__reduce__": reduce, "__module__": __name__})


def accept_keyword_alias(name: str, method: _Method) -> _Method:
    """Lets a method's first argument also come under the name that pytorch-ood's class gives it."""

    @functools.wraps(method)
    def with_either_name(self: Any, *arguments: Any, **options: Any) -> Any:
        first = (options.pop(name),) if name in options else ()
        return method(self, *first, *arguments, **options)

    return cast(_Method, with_either_name)
