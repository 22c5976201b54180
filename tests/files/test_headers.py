"""The header rule, in every reader: pandas' default header is never read as data."""

import itertools

import numpy as np
import pandas as pd
import pytest

import pmjax as pm
from pmjax.files.arrays import read_matrix, read_per_run

PRICING = pm.games.dynamic_pricing(3)
VALUE_GENERATORS = {
    "integers": lambda rng, shape: rng.integers(2, size=shape),
    "floats": lambda rng, shape: rng.random(shape).round(3),
    "integral floats": lambda rng, shape: rng.integers(2, size=shape) * 1.0,
    "booleans": lambda rng, shape: rng.random(shape) < 0.5,
}
READERS = {
    "contexts": lambda path, width, header: pm.load_contexts(path, "*", header=header),
    "losses": lambda path, width, header: pm.load_outcomes(path, pm.games.bandit(width, table=False), header=header),
    "matrix": lambda path, width, header: read_matrix(path, header),
    "per_run": lambda path, width, header: read_per_run(path, header, as_text=False)[0],
}


@pytest.mark.parametrize("generate", VALUE_GENERATORS.values(), ids=list(VALUE_GENERATORS))
@pytest.mark.parametrize("read", READERS.values(), ids=list(READERS))
def test_reader_returns_exact_rows_or_asks_for_header_option(read, generate, tmp_path):
    rng = np.random.default_rng(0)
    path = tmp_path / "table.csv"
    layouts = {"header": True, "index": True}, {"header": True, "index": False}, {"header": False, "index": False}
    for row_count, width, layout in itertools.product((2, 12), (1, 2, 3), layouts):
        values = generate(rng, (row_count, width))
        pd.DataFrame(values).to_csv(path, **layout)
        try:
            actual = read(path, width, None)
        except ValueError as error:
            assert "header=True" in str(error)
            assert path.read_text().splitlines()[0] == ",".join(map(str, range(width)))
            actual = read(path, width, layout["header"])
        assert np.array_equal(np.reshape(actual, (-1, width)), values)


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_load_outcomes_requires_header_option_for_leading_zero(suffix, tmp_path):
    path = tmp_path / f"log{suffix}"
    series = pd.Series([2, 0, 2])
    write = series.to_csv if suffix == ".csv" else series.to_excel
    write(path, index=False)
    with pytest.raises(ValueError, match=r"line 1 \(0\) could be a header or data.*header=True.*header=False"):
        pm.load_outcomes(path, PRICING, first_index=0)
    assert pm.load_outcomes(path, PRICING, header=True).tolist() == [2, 0, 2]
    assert pm.load_outcomes(path, PRICING, header=False).tolist() == [0, 2, 0, 2]


@pytest.mark.parametrize("content", ["0,1\n7,2\n8,0\n", "index,0\n0,2\n1,0\n", "user,0\nann,2\nbob,0\n"])
def test_load_outcomes_requires_header_option_for_selected_column(content, tmp_path):
    path = tmp_path / "log.csv"
    path.write_text(content)
    with pytest.raises(ValueError, match="could be a header or data"):
        pm.load_outcomes(path, PRICING, column=1)
    assert pm.load_outcomes(path, PRICING, column=1, header=True).tolist() == [2, 0]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("0,1\n2024-01-01,2\n2024-01-02,0\n", [2, 0]),
        ("2024-01-01,0\n2024-01-02,2\n", [0, 2]),
        ("web,0\napp,1\nweb,2\n", [0, 1, 2]),
        ("1,0\n2,2\n", [0, 2]),
        ("0,0\n1,2\n", [0, 2]),
    ],
)
def test_load_outcomes_infers_header_from_other_columns(content, expected, tmp_path):
    path = tmp_path / "log.csv"
    path.write_text(content)
    assert pm.load_outcomes(path, PRICING, column=1).tolist() == expected


def test_read_matrix_infers_header_from_square_shape(tmp_path):
    path = tmp_path / "adjacency.csv"
    for header in True, False:
        pd.DataFrame([[0, 1], [1, 0]]).to_csv(path, index=False, header=header)
        assert read_matrix(path, None, is_square=True).tolist() == [[0, 1], [1, 0]]


def test_load_contexts_requires_header_option_for_mixed_first_row(tmp_path):
    path = tmp_path / "contexts.csv"
    path.write_text("age,2020\n30,0.5\n")
    with pytest.raises(ValueError, match="could be a header or data"):
        pm.load_contexts(path)
    assert pm.load_contexts(path, "2020,age", header=True).tolist() == [[0.5, 30]]
