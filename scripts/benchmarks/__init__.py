"""The benchmarks of scripts/benchmark.py. They share instances with the tests and the study files."""

import sys
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
sys.path += [str(REPOSITORY_ROOT / "tests"), str(REPOSITORY_ROOT / "docs" / "studies")]
