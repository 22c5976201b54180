"""The examples and links of the manual, the notebooks, and the docstrings of the public names."""

import doctest
import inspect
import re
import runpy

import nbformat
import pytest
from paths import ROOT

import pmjax

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
ABSOLUTE_PATH_PATTERN = r"(?<![\w.])/(?:home|Users|root|tmp|var|usr|opt|work)/\S*|\b[A-Z]:\\\w\S*"


def find_python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def find_broken_links(path, text):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", text)
    return [target for target in targets if not (path.parent / target).exists()]


@pytest.mark.manual
@pytest.mark.parametrize("page", list(filter(find_python_blocks, PAGES)), ids=lambda page: page.name)
def test_page_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(find_python_blocks(page)), {"__name__": __name__})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_links_resolve(page):
    assert find_broken_links(page, page.read_text(encoding="utf-8")) == []


def assert_clean_outputs(notebook):
    """Assert that the cells ran in order and drew a figure, with no error, warning or absolute path."""
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    outputs = [output for cell in cells for output in cell.outputs]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert [output for output in outputs if output.output_type == "error" or output.get("name") == "stderr"] == []
    assert any("image/png" in output.get("data", {}) for output in outputs)
    texts = [output.get("text", "") + output.get("data", {}).get("text/plain", "") for output in outputs]
    assert re.findall(ABSOLUTE_PATH_PATTERN, "\n".join(texts)) == []


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_stores_clean_outputs(path):
    """scripts/notebooks.py regenerates them."""
    notebook = nbformat.read(path, as_version=4)
    assert_clean_outputs(notebook)
    assert not any("execution" in cell.metadata for cell in notebook.cells)
    markdown = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    assert find_broken_links(path, markdown) == []


@pytest.mark.manual
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_with_clean_outputs(path, monkeypatch):
    monkeypatch.setenv("PMJAX_QUICK", "1")
    execute_notebook = runpy.run_path(str(ROOT / "scripts/notebooks.py"))["execute_notebook"]
    assert_clean_outputs(execute_notebook(path))


@pytest.mark.parametrize("module_name", ["pmjax", "games", "ftrl", "plots"])
def test_every_public_callable_has_doctest(module_name):
    module = getattr(pmjax, module_name, pmjax)
    docstrings = {name: getattr(module, name).__doc__ for name in module.__all__ if callable(getattr(module, name))}
    assert docstrings
    assert [name for name, text in docstrings.items() if not doctest.DocTestParser().get_examples(text or "")] == []


def test_every_public_signature_can_be_inspected():
    """Python evaluates annotations on demand, and some name libraries that are imported lazily."""
    modules = [pmjax, *filter(inspect.ismodule, (getattr(pmjax, name) for name in pmjax.__all__))]
    members = [getattr(module, name) for module in modules for name in module.__all__]
    classes = filter(inspect.isclass, members)
    methods = [method for cls in classes for _, method in inspect.getmembers(cls, inspect.isfunction)]
    functions = filter(inspect.isfunction, members + methods)
    signatures = {function.__qualname__: inspect.signature(function) for function in functions}
    assert "Dataset" in str(signatures["to_dataset"].return_annotation)
