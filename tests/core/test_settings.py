import importlib
import inspect
import pkgutil

import numpy as np

import pmjax as pm
from pmjax.core.pytree_dataclass import PyTreeDataclass, is_fully_builtin
from pmjax.learners import LEARNERS


def test_every_concrete_pmjax_class_declares_is_builtin():
    modules = [
        importlib.import_module(module.name)
        for package in ("core", "environments", "ftrl", "learners")
        for module in pkgutil.walk_packages(importlib.import_module(f"pmjax.{package}").__path__, f"pmjax.{package}.")
    ]
    classes = {cls for module in modules for _, cls in inspect.getmembers(module, inspect.isclass)}
    leaf_classes = [cls for cls in classes if issubclass(cls, PyTreeDataclass) and not cls.__subclasses__()]
    assert [cls for cls in [*leaf_classes, *LEARNERS.values()] if not cls.is_builtin] == []


def test_is_built_in_is_not_inherited_and_ignores_module_name():
    subclass = type("Subclass", (pm.Uniform,), {"__module__": "pmjax.learners"})
    assert is_fully_builtin(pm.Uniform())
    assert not is_fully_builtin(subclass())


def test_normalize_fields_runs_before_validate_with_per_run_fields():
    class Weighted(pm.Uniform):
        weights: object
        rate: float = 1.0

        def normalize_fields(self):
            return {"weights": np.divide(self.weights, sum(self.weights))}

        def validate(self):
            assert self.weights.sum() == 1

    for rate in 2, pm.per_run([1, 2]):
        np.testing.assert_array_equal(Weighted([1, 3], rate).weights, [0.25, 0.75])
