"""Probability distributions written as text."""

import numpy as np
import pytest

from pmjax.files.values import parse_distributions
from pmjax.sweeps.study_file import read_study_file


@pytest.mark.parametrize(
    "text",
    ["20%,30%,50%", "20 % 30 % 50 %", "0.2 0.3 0.5", "0.2, .3, 1 / 2", "0,2;0,3;0,5", "0,2 0,3 0,5", "[0.2 0.3 0.5]"],
)
def test_parse_distributions_accepts_separators_and_ratios(text):
    assert parse_distributions("distribution", text, 3) == [0.2, 0.3, 0.5]


@pytest.mark.parametrize("text", ["[1/4,3/4],[1,0]", "[[0.25, 0.75], [1, 0]]", "[0.25 0.75; 1 0]", "(25%,75%),(1,0)"])
def test_parse_distributions_splits_rows(text):
    assert parse_distributions("distributions", text, 2) == [[0.25, 0.75], [1, 0]]


@pytest.mark.parametrize("text", ["uniform", "1/3,1/3,1/3", "0.3333,0.3333,0.3333", "33%,33%,33%"])
def test_parse_distributions_recovers_thirds(text):
    assert parse_distributions("distribution", text, 3) == pytest.approx([1 / 3] * 3, abs=1e-15)


def test_parse_distributions_normalizes_rounded_values():
    rng = np.random.default_rng(0)
    for outcome_count, digit_count in rng.integers(2, 7, (200, 2)):
        exact = rng.dirichlet(np.ones(outcome_count))
        parsed = parse_distributions("distribution", ",".join(f"{x:.{digit_count}f}" for x in exact), outcome_count)
        assert abs(sum(parsed) - 1) <= 1e-5
        assert np.abs(parsed - exact).max() < outcome_count * 10.0**-digit_count


@pytest.mark.parametrize("text", ["0.3,0.3,0.3", "0.3300,0.3300,0.3300", "0.5,0.25,0.24", "0.45,0.54", "20,30,50"])
def test_parse_distributions_keeps_deficit_beyond_rounding(text):
    assert parse_distributions("distribution", text, 3) == [float(x) for x in text.split(",")]


def test_read_study_file_keeps_digits_and_rejects_ambiguous_counts(tmp_path):
    file = tmp_path / "study.toml"
    file.write_text("c2 = 1.500\ndistribution = [0.3300, 0.3300, 0.3300]")
    document = read_study_file(file)
    assert type(document["c2"]) is float
    assert parse_distributions("distribution", document["distribution"], 3) == [0.33] * 3
    for line, message in ("horizon = 100.000", "could be 100 or 100000"), ("horizon = 100,000", "without commas"):
        file.write_text(line)
        with pytest.raises(ValueError, match=message):
            read_study_file(file)
