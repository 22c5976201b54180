"""The paths of the repository and of the test data."""

from pathlib import Path

ROOT = next(directory for directory in Path(__file__).parents if (directory / "pyproject.toml").exists())
DATA = ROOT / "tests" / "data"
