"""The syntax of command-line arguments."""

import pytest

from pmjax.cli.arguments import parse_component, parse_value


def test_parse_component_splits_name_and_arguments():
    assert parse_component("bobw") == ("bobw", {})
    assert parse_component("x:c2=0.5, c1=theory,strict=false,B=none")[1] == {
        "c2": 0.5,
        "c1": "theory",
        "strict": False,
        "B": None,
    }
    assert parse_component("x:rows=[[1,0],[0,1]],n=1_000,p=0.2,0.8")[1] == {
        "rows": [[1, 0], [0, 1]],
        "n": 1000,
        "p": [0.2, 0.8],
    }


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        *(("horizon", text, 100_000) for text in ("100,000", "100 000", "100'000", "100_000", "1e5", "100000.0")),
        ("horizon", "1.000.000", 10**6),
        ("seeds", "4,096", 4096),
        ("checkpoints", "10,100", [10, 100]),
        ("checkpoints", "10 100 1000", [10, 100, 1000]),
        ("lengths", "2,000", 2000),
        ("horizon", "1,500", 1500),
        ("lengths", "[1,500]", [1, 500]),
        ("lengths", "100,2000", [100, 2000]),
        ("c2", "1.500", 1.5),
    ],
)
def test_parse_value_reads_counts(key, text, value):
    assert parse_value(key, text) == value


@pytest.mark.parametrize(
    ("key", "text"), [("budget", "1.500"), ("checkpoints", "10,1.000"), ("lengths", "1,000,2,000"), ("cost", "1,050")]
)
def test_parse_value_rejects_ambiguous_separators(key, text):
    with pytest.raises(ValueError, match=f"{key} is .*(could be|commas separate)"):
        parse_value(key, text)


@pytest.mark.parametrize(("key", "text"), [("lengths", "1,500"), ("lengths", "1 500"), ("checkpoints", "1,500")])
def test_parse_value_rejects_text_that_is_both_number_and_list(key, text):
    with pytest.raises(ValueError, match=r"one number or a list. Write 1500 or \[1,500\]"):
        parse_value(key, text)
