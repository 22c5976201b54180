"""Run the notebooks, and store their outputs in them.

    python scripts/notebooks.py [NAME ...]

A name is a notebook's path or the start of its file's name, such as 3. With no name, all are run.

If the environment variable PMJAX_QUICK is set, as in the tests, the long notebooks shrink their experiments. Their
prose describes the full experiments, so do not store those outputs.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import nbclient
import nbformat

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


def execute_notebook(path):
    """Return the notebook with new outputs, executed in an empty working directory."""
    notebook = nbformat.read(path, as_version=4)
    variables = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    with tempfile.TemporaryDirectory() as directory:
        client = nbclient.NotebookClient(notebook, record_timing=False, resources={"metadata": {"path": directory}})
        client.execute(env=variables)
    notebook.metadata = {"kernelspec": notebook.metadata.kernelspec, "language_info": {"name": "python"}}
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = normalize_outputs(cell.outputs)
    return notebook


def normalize_outputs(outputs):
    """Drop progress bars, which end no line, and join consecutive stream outputs, so that timing changes nothing."""
    normalized = []
    for output in outputs:
        if output.get("name") == "stderr" and "\n" not in output.text:
            continue
        if normalized and "name" in output and normalized[-1].get("name") == output.name:
            normalized[-1].text += output.text
        else:
            normalized.append(output)
    return normalized


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*")
    paths = []
    for name in parser.parse_args().names or [""]:
        matches = [path for path in NOTEBOOKS if path.name.startswith(Path(name).name)]
        if not matches:
            parser.error(f"No notebook's name starts with {name!r}.")
        paths += matches
    for path in paths:
        start_time = time.monotonic()
        nbformat.write(execute_notebook(path), path)
        print(f"{path.name}: {time.monotonic() - start_time:.0f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
