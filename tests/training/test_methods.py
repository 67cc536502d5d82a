"""The hooks of a method."""

import pytest

import ucl_fast as uf


@pytest.mark.parametrize(
    ("name", "hook"),
    [
        ("views", "draw_views"),
        ("final_relu", "make_resnet"),
        ("wide", "make_resnet"),
        ("later_lr", "make_optimiser"),
    ],
)
def test_a_name_that_training_would_ignore_is_refused(name, hook):
    with pytest.raises(TypeError, match=f"defines {name}, .* override {hook}"):
        type("Mine", (uf.Lucir,), {name: 1})
    reading_it = type("Mine", (uf.Lucir,), {name: 1, hook: lambda self, *_: getattr(self, name)})
    assert getattr(reading_it(), hook)() == 1
