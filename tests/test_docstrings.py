"""Every public function and class has an example in its docstring, and the example runs."""

import doctest
from importlib import import_module

import pytest

import diffoseg

PACKAGES = [*diffoseg._SUBPACKAGES, "training", "workflows"]
MODULES = [diffoseg, *(import_module(f"diffoseg.{name}") for name in PACKAGES)]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in MODULES
    for name in module.__all__
    if callable(getattr(module, name))
}
PUBLIC |= {
    f"Model.{name}": getattr(diffoseg.Model, name) for name in ("sample", "segment", "bands")
}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_example_runs(name, after_the_demo, monkeypatch):
    monkeypatch.setattr("diffoseg.commands.demo._CASES", 6)
    monkeypatch.setattr("diffoseg.reviewing.calibrate._EXAMPLES", 1)
    monkeypatch.setattr("diffoseg.reviewing.scorer._STEPS", 20)
    text = PUBLIC[name].__doc__ or ""
    example = doctest.DocTestParser().get_doctest(text, {"diffoseg": diffoseg}, name, None, 0)
    assert example.examples, f"{name} has no example"
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    failed, attempted = doctest.DocTestRunner(optionflags=flags).run(example)
    assert (failed, attempted) == (0, len(example.examples))
