"""Games and outcome logs in hand-written files: accepted forms, and errors."""

import json

import numpy as np
import pytest

from pmjax import Game, games, load_game, load_outcomes

GAME = Game(
    [[0, 1.5, 2], [2, 0, -1]], [["None", "NA", "NA"], ["", "oui", "oui"]], ["$5", "<é>"], ["low", "médium", "NA"]
)
LOSS = "price,low,médium,NA\n$5,0,1.5,2\n<é>,2,0,-1\n"
FEEDBACK = "price,low,médium,NA\n$5,None,NA,NA\n<é>,,oui,oui\n"
TOML = "loss = [[1, 0], [0, 1]]\nfeedback = [['-', '-'], [1, '1']]\n"
FORMATTERS = {
    "clean": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "semicolons": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "separator hint": lambda text: "sep=|\n" + text.replace(",", "|"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n,,\n\n"),
    "title": lambda text: "Hotel; 2024,,,\n\n" + text,
    "comment": lambda text: "# saved today, by me\n" + text,
    "spaces": lambda text: text.replace(",", "\xa0 , ").replace("\n", " \n"),
    "padding tabs": lambda text: text.replace(",", ",\t"),
    "margins": lambda text: "".join(f",{line},\n" for line in text.splitlines()),
    "split accents": lambda text: text.replace("é", "e\u0301").replace("-1", "\u22121"),
}


@pytest.fixture
def write_file(tmp_path):
    def write_file(content, name="file.csv"):
        path = tmp_path / name
        if isinstance(content, np.ndarray):
            path = path.with_suffix(".npy")
            np.save(path, content)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


def test_load_game_reads_toml_and_json(write_file):
    assert load_game(write_file(FORMATTERS["windows"](TOML), "game.toml")) == Game(
        [[1, 0], [0, 1]], [["-", "-"], [1, "1"]]
    )
    assert load_game(write_file(json.dumps(GAME.to_dict()), "game.JSON")) == GAME


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("g.toml", TOML + "action = []", "Did you mean 'actions'"),
        ("g.toml", "loss = [[1]]", "'feedback' is missing"),
        ("g.toml", "loss = [[1]\nx", "not valid TOML.*line 2"),
        ("g.toml", TOML.replace("1, 0", "nan, 0"), r"loss\[0\]\[0\] is nan"),
        ("g.toml", TOML.encode("utf-16"), "Save it as UTF-8"),
        ("g.json", '{"loss": 1, "loss": 2}', "appears twice"),
        ("g.json", "[]", "top level"),
        ("g.yaml", "", ".toml or .json"),
        ("g.csv", LOSS, "two files"),
    ],
)
def test_load_game_rejects_invalid_document(write_file, name, content, message):
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        load_game(write_file(content, name))


def test_load_game_reports_missing_file_as_value_error(tmp_path):
    with pytest.raises(ValueError, match="absent.toml: cannot be read"):
        load_game(tmp_path / "absent.toml")


@pytest.mark.parametrize("reformat", FORMATTERS.values(), ids=FORMATTERS)
def test_readers_ignore_formatting_differences(write_file, reformat):
    assert load_game(write_file(reformat(LOSS), "loss.csv"), write_file(reformat(FEEDBACK))) == GAME
    log = write_file(reformat("day,outcome\n1,médium\n2,NA\n3,low\n"))
    assert load_outcomes(log, GAME).tolist() == [1, 2, 0]


@pytest.mark.parametrize(
    ("loss", "feedback", "actions", "outcomes"),
    [
        ("1,0\n0,1", "n,n\nx,y", None, None),
        ("a,b\n1,0\n0,1", "a,b\nn,n\nx,y", None, ["a", "b"]),
        ("s,1,0\nt,0,1", "s,n,n\nt,x,y", ["s", "t"], None),
        (",80,90\n5,1,0\n6,0,1", ",80,90\n5,n,n\n6,x,y", [5, 6], [80, 90]),
        (",a,b\ns,1,0\nt,0,1", "n,n\nx,y", ["s", "t"], ["a", "b"]),
        (",a,b\ns,1,0\nt,0,1", ",B,A\nt,y,x\ns,n,n", ["s", "t"], ["a", "b"]),
    ],
)
def test_load_game_detects_header_and_index(write_file, loss, feedback, actions, outcomes):
    expected = Game([[1, 0], [0, 1]], [["n", "n"], ["x", "y"]], actions, outcomes)
    assert load_game(write_file(loss, "loss.csv"), write_file(feedback)) == expected


@pytest.mark.parametrize("row", ["1.234,5;2.000", "1 234,5;2000", '"1,234.5",2e3', "1234.500,2000.000"])
def test_load_game_parses_number_formats(write_file, row):
    assert load_game(write_file(row, "loss.csv"), write_file("a,b")).loss.tolist() == [[1234.5, 2000]]


@pytest.mark.parametrize(
    ("loss", "feedback", "message"),
    [
        ("1,234;0\n0;1", "n,n\nx,y", "could be 1.234 or 1234"),
        ("1,5;0\n0;1.5", "n,n\nx,y", "line 2.*decimal mark"),
        ("1,0\n,1", "n,n\nx,y", "line 2, column 0: an empty cell"),
        ("1,0\n0,1,2", "n,n\nx,y", "line 1 has 2 cells"),
        ("NA,0\n0,1", "n,n\nx,y", "loss.csv: line 1, column 0: 'NA' is not a number"),
        ("0,1\n1,0\n0,1", "0,1\nn,n\nx,y", "could be names or losses"),
        ("a,b\n1,0\n0,1", "a,b\n,\nx,y", "only empty cells are skipped"),
        ("1,0\n0,1", "Buy,buy\nx,y", "one symbol"),
        ("1,0\n0,1", "1,1.0\nx,y", "one symbol"),
        ("1,0\n0,1", "é,n\nx,y".encode("cp1252"), "UTF-8"),
        ("", "n", "empty"),
    ],
)
def test_load_game_rejects_ambiguous_or_malformed_tables(write_file, loss, feedback, message):
    with pytest.raises(ValueError, match=message):
        load_game(write_file(loss, "loss.csv"), write_file(feedback))


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("2\n0\n1\n", {}),
        ("valuation\n2.0\n0.0\n1.0\n", {}),
        ("My log\n\nOutcome\nNA\nLOW\nmédium\n", {}),
        ("3\n1\n2\n", {"first_index": 1}),
        ("t;x\n1;2,0\n2;0,0\n3;1,0\n", {"column": "x"}),
        ("NA,\nlow,late\nmédium,late\n", {"column": 0}),
        ("7,2\n8,0\n9,1\n", {"column": "1"}),
        (np.array([2.0, 0, 1]), {}),
        (np.array(["NA", "low", "médium"]), {}),
        (np.array([[7, 3], [8, 1], [9, 2]]), {"column": 1, "first_index": 1}),
    ],
)
def test_load_outcomes_reads_names_and_indices(write_file, content, options):
    assert load_outcomes(write_file(content), GAME, **options).tolist() == [2, 0, 1]


def test_load_outcomes_keeps_seed_axis_of_npy(write_file):
    assert load_outcomes(write_file(np.array([[0, 2], [1, 1]])), GAME).tolist() == [[0, 2], [1, 1]]


def test_load_outcomes_matches_numeric_names(write_file):
    assert load_outcomes(write_file("010\n001\n"), games.bandit()).tolist() == [2, 1]
    assert load_outcomes(write_file("2\n1.0\n"), Game([[0] * 3], [[0] * 3], outcomes=[1, 2, 3])).tolist() == [1, 0]
    with pytest.raises(ValueError, match="names or their indices"):
        load_outcomes(write_file("2\n0\n"), Game([[0] * 3], [[0] * 3], outcomes=[0, 2, 4]))


@pytest.mark.parametrize("game", [GAME, games.dynamic_pricing(3)], ids=["named", "unnamed"])
@pytest.mark.parametrize("content", ["1\n2\n1\n", "1\n2\n3\n", np.array([1, 2])])
def test_load_outcomes_requires_first_index_without_zero(write_file, game, content):
    with pytest.raises(ValueError, match="first_index=1"):
        load_outcomes(write_file(content), game)
    assert load_outcomes(write_file(content), game, first_index=1)[:2].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("0\n3\n", {"header": False}, "line 2: 3 is out of range"),
        ("0\n1\n", {"first_index": 1, "header": False}, "line 1: 0 is out of range"),
        ("0\n1.5\n", {"header": False}, "'1.5' is not an outcome"),
        ("nan\n0\n1\n", {}, "line 1: 'nan'"),
        ("lwo\nlow\n", {}, "If it is the header"),
        ("low\nmedium\n", {}, "Did you mean 'médium'"),
        ("a,b\n0,1\n", {}, "2 columns"),
        ("day,value\n0,1\n", {"column": "vlaue"}, "Did you mean 'value'"),
        ("day,outcome\n1,0\n2,\n", {}, "line 3: an empty cell"),
        ('note,outcome\n"two\nlines",0\nlate,\n', {}, "line 4: an empty cell"),
        ("1x\n0\n1\n", {}, "could be a header or data"),
        ('outcome,note\n0,"oops\n1,fine\n', {}, "unclosed quote"),
        (np.array([0, np.nan]), {}, r"entry \[1\]: 'nan'"),
        (np.array([0, None]), {}, "not a plain NumPy array"),
        (np.zeros((3, 1)), {}, "column=0"),
    ],
)
def test_load_outcomes_rejects_ambiguous_or_malformed_log(write_file, content, options, message):
    with pytest.raises(ValueError, match=message):
        load_outcomes(write_file(content), GAME, **options)
