"""Games and logs as NumPy, pandas, R, MATLAB and Excel write them."""

import json
from zipfile import ZipFile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from pmjax import Game, games, load_game, load_outcomes

LOSS = [[1.5, 0, 250], [0, 1, 100.125]]
SIGNAL = [[0, 0, 0], [0, 1, 1]]
APPLES = games.apple_tasting()


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_text(name, content):
    with open(name, "w", encoding="utf-8") as file:
        file.write(content)
    return name


def load_csv_game(loss, feedback):
    return load_game(write_text("loss.csv", loss), write_text("feedback.csv", feedback))


def make_labelled_frame(matrix):
    return pd.DataFrame(matrix, ["sell", "taste"], ["a", "b", "c"])


MATRIX_WRITERS = {
    "savetxt.txt": np.savetxt,
    "padded.txt": lambda path, data: np.savetxt(path, data, "%9.3f"),
    "comments.txt": lambda path, data: np.savetxt(path, data, header="a, b; c\nby me", footer="the end, at last"),
    "commas.csv": lambda path, data: np.savetxt(path, data, "%g", ",", header="a,b,c", comments=""),
    "default.csv": lambda path, data: pd.DataFrame(data).to_csv(path),
    "bare.csv": lambda path, data: pd.DataFrame(data).to_csv(path, index=False, header=False),
    "no_index.csv": lambda path, data: make_labelled_frame(data).to_csv(path, index=False),
    "no_header.csv": lambda path, data: make_labelled_frame(data).to_csv(path, header=False),
    "index_name.csv": lambda path, data: pd.DataFrame(data).to_csv(path, index_label="action"),
    "spaces.txt": lambda path, data: pd.DataFrame(data).to_csv(path, sep=" "),
    "to_string.txt": lambda path, data: make_labelled_frame(data).to_string(path),
    "default.xlsx": lambda path, data: pd.DataFrame(data).to_excel(path),
    "bare.xlsx": lambda path, data: pd.DataFrame(data).to_excel(path, index=False, header=False),
    "moved.xlsx": lambda path, data: make_labelled_frame(data).to_excel(path, startrow=2, startcol=3),
}


@pytest.mark.parametrize("name", MATRIX_WRITERS)
def test_load_game_reads_numpy_and_pandas_tables(name):
    MATRIX_WRITERS[name](f"loss_{name}", LOSS)
    MATRIX_WRITERS[name](f"feedback_{name}", [[7, 7, 7], [7, 3, 3]])
    game = load_game(f"loss_{name}", f"feedback_{name}")
    assert (game.loss.tolist(), game.signal.tolist()) == (LOSS, SIGNAL)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"index": False}, {"header": False}])
def test_load_game_requires_table_labels_for_partial_pandas_labels(options):
    rng = np.random.default_rng(0)
    for shape in rng.integers(2, 6, (40, 2)):
        loss = rng.integers(0, 4, shape)
        for feedback in loss, rng.integers(0, 4, shape), rng.choice(["a", "b"], shape):
            tables = [pd.DataFrame(matrix).to_csv(**options) for matrix in (loss, feedback)]
            with pytest.raises(ValueError, match="loss.csv: .*could be names or losses.*table_labels"):
                load_csv_game(*tables)
            game = load_game("loss.csv", "feedback.csv", table_labels="header" if "index" in options else "index")
            assert np.array_equal(game.loss, loss)


@pytest.mark.parametrize(
    ("loss", "feedback"),
    [
        ('"V1" "V2"\n"1" 0.5 0\n"2" 0 1e+00', '"V1" "V2"\n"1" NA NA\n"2" "not good" "good"'),
        ("V1\tV2\nsell\t0.5\t0\ntaste\t0\t1", "V1\tV2\nsell\tNA\tNA\ntaste\ta\tb"),
        ('"80","90"\n"1",0.5,0\n"2",0,1', '"80","90"\n"1",1,1\n"2",0,1'),
        ('"";"V1";"V2"\n"1";0,5;0\n"2";0;1', '"";"V1";"V2"\n"1";NA;NA\n"2";"a";"b"'),
        ("0.5,0;\n0,1", "a,a;\nb,c"),
        ("0.5 0 ;\n0 1 ;", "a a;\nb c;"),
        ("   5.0000000e-01   0.0000000e+00\n   0.0000000e+00   1.0000000e+00", "- -\nrotten good"),
        ("1/2,0\n0,3 / 3", "-,-\n0/1,0/2"),
        ("arm,rain,sun\n10,0.5,0\n20,0,1", "arm,rain,sun\n20,0,1\n10,1,1"),
        ("size,rain,sun\n10,0.5,0\n20,0,1", '[none],[none]\n"(0, 5]","(5, 9]"'),
    ],
)
def test_load_game_reads_r_matlab_and_hand_written_tables(loss, feedback):
    game = load_csv_game(loss, feedback)
    assert (game.loss.tolist(), game.signal.tolist()) == ([[0.5, 0], [0, 1]], [[0, 0], [0, 1]])


@pytest.mark.parametrize(
    ("loss", "feedback", "shape"),
    [
        ("1,1\n0,1", "1,0\n0,1", (2, 2)),
        ("1,1,0\n0,1,2", "1,0,0\n0,1,1", (2, 3)),
        ("0,1\n1,0", None, (2, 2)),
        ("0.1,0.5,0.9\n0.7,0.2,0.3\n0.4,0.4,0", None, (3, 3)),
        ("arm,rain,sun\n1,0,1\n2,1,0", None, (2, 2)),
        ("price up,flat,price down\n1,0,1\n0,1,0", None, (2, 3)),
        ("action 1,1,0\naction 2,0,1\naction 3,1,1", None, (3, 2)),
        ("reward,nothing\n1,0\n0,1", None, (2, 2)),
    ],
)
def test_load_game_classifies_shared_first_row_and_column(loss, feedback, shape):
    assert load_csv_game(loss, feedback or loss).loss.shape == shape


@pytest.mark.parametrize(
    ("loss", "feedback", "message"),
    [
        ("1,0\n0,1", "[1,1]\n[0,1]", "feedback.csv: line 1: .*bracket"),
        ("1,0\n0,1", "[[1 1]\n [0 1]]", "feedback.csv: .*bracket"),
        ("1,0\n0,1", "(1, 1),\n(0, 1),", "feedback.csv: .*bracket"),
        ("L = [1 0; 0 1];", "a a\nb c", "loss.csv: .*bracket"),
        ("1,0;0,1", "a,a;b,c", "whole row"),
        ("50%,30%\n0,1", "n,n\nx,y", "loss.csv: '50%'.* is not a number"),
        ("1/0,1\n0,1", "n,n\nx,y", "loss.csv: .*'1/0'"),
        ("1 0 0\n0 1 1", "n n\nx y z", "feedback.csv: line 1 has one cell fewer"),
        ("size,rain,sun\n10,0,1\n20,1,0", None, "could be names or losses"),
        ("size,rain,sun\n5,0,9\n2,1,0", "size,rain,sun\n2,a,b\n5,a,a", "could be names or losses"),
        ("Reward,a,b\ns,1,0\nt,0,1", "n,n\nx,y", "loss.csv: 'Reward'.*Negate"),
        ("1,0\n0,1", "a,#REF!\nx,y", "feedback.csv: line 1: #REF! is a spreadsheet's error"),
        ("Payoff matrix\n1,0\n0,1", "n,n\nx,y", "Negate"),
    ],
)
def test_load_game_error_names_the_invalid_file(loss, feedback, message):
    with pytest.raises(ValueError, match=message):
        load_csv_game(loss, feedback or loss)


def test_load_game_parses_fractions_and_rejects_typos_in_documents():
    def load_document(**document):
        return load_game(write_text("g.json", json.dumps({"feedback": [["a", "a"], ["a", "b"]]} | document)))

    assert load_document(loss=[["1/4", 0], [0, "-1/2"]]).loss.tolist() == [[0.25, 0], [0, -0.5]]
    with pytest.raises(ValueError, match="Negate"):
        load_document(rewards=[[1, 0], [0, 1]])
    for row in ["None", "none "], ["a", "a "], ["1", "1.0"], ["é", "e\u0301"]:
        with pytest.raises(ValueError, match=r"feedback\[1\]: .*one symbol"):
            load_document(loss=[[1, 0], [0, 1]], feedback=[[0, 0], row])
    with pytest.raises(ValueError, match="fraction in quotes"):
        load_game(write_text("g.toml", "loss = [[1/3, 0]]"))


def test_load_game_reads_and_validates_single_workbook():
    with pd.ExcelWriter("game.xlsx") as workbook:
        pd.DataFrame([["by me"]]).to_excel(workbook, sheet_name="Notes")
        make_labelled_frame([["-", None, None], ["x", "y", "y"]]).to_excel(workbook, sheet_name="Feedback", startrow=1)
        make_labelled_frame(LOSS).to_excel(workbook, sheet_name="Losses")
    workbook = openpyxl.load_workbook("game.xlsx")
    workbook["Feedback"]["A1"] = "What we see"
    for cells in "A1:D1", "B3:D3":
        workbook["Feedback"].merge_cells(cells)
    workbook.save("game.xlsx")
    game = load_game("game.xlsx")
    assert (game.loss.tolist(), game.signal.tolist(), game.actions) == (LOSS, SIGNAL, ("sell", "taste"))

    def assert_rejected(message):
        workbook.save("game.xlsx")
        with pytest.raises(ValueError, match=message):
            load_game("game.xlsx")

    workbook["Losses"].title = "Rewards"
    assert_rejected("Negate")
    workbook["Rewards"].title = "Table"
    assert_rejected("has the sheets Notes, Feedback, Table")
    del workbook["Notes"], workbook["Feedback"]
    assert_rejected("has one sheet")
    workbook["Table"]["B2"] = "=1+1"
    assert_rejected("Table!B2 has never been computed")
    with pytest.raises(ValueError, match="not an Excel workbook"):
        load_game(write_text("game.xlsx", "1,0"))


def write_formula_workbook(formula, value=0):
    """Write a game with XlsxWriter, which stores `value` as the result of the formula in loss!B3."""
    with pd.ExcelWriter("game.xlsx", engine="xlsxwriter") as writer:
        make_labelled_frame(LOSS).to_excel(writer, sheet_name="loss")
        make_labelled_frame(SIGNAL).to_excel(writer, sheet_name="feedback")
        writer.sheets["loss"].write_formula("B3", formula, None, value)
        writer.book.add_worksheet("notes").write_formula("A1", "=1+1")


def test_load_game_rejects_xlsxwriter_placeholder_value():
    write_formula_workbook("=1/3")
    with pytest.raises(ValueError, match="loss!B3 has never been computed"):
        load_game("game.xlsx")
    write_formula_workbook("=1/4", value=0.25)
    assert load_game("game.xlsx").loss[1, 0] == 0.25


@pytest.mark.parametrize(
    "settings",
    [b'calcId="191029"', b'iterateCount="100" refMode="A1" iterate="false" iterateDelta="0.001"'],
    ids=["Excel", "LibreOffice"],
)
def test_load_game_reads_formula_computed_as_zero(settings):
    write_formula_workbook("=1-1")
    with ZipFile("game.xlsx") as source, ZipFile("saved.xlsx", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b'calcId="124519" fullCalcOnLoad="1"', settings))
    assert load_game("saved.xlsx").loss.tolist() == LOSS


def test_load_game_distinguishes_boolean_names_from_boolean_losses():
    game = load_csv_game("False,True\n1,0\n0,1", "False,True\nn,n\nx,y")
    assert game.outcomes == ("False", "True")
    assert load_csv_game("TRUE,FALSE\nFALSE,TRUE", "n,n\nx,y").loss.tolist() == game.loss.tolist() == [[1, 0], [0, 1]]


LOG_WRITERS = {  # XlsxWriter would store nothing for a missing value in the last row of a single column
    "default.csv": lambda path, data: pd.Series(data).to_csv(path),
    "named.csv": lambda path, data: pd.Series(data, name="outcome").to_csv(path, index=False),
    "bare.csv": lambda path, data: pd.Series(data).to_csv(path, index=False, header=False),
    "default.xlsx": lambda path, data: pd.Series(data).to_excel(path),
    "named.xlsx": lambda path, data: pd.Series(data, name="outcome").to_excel(path, index=False, engine="openpyxl"),
    "savetxt.txt": np.savetxt,
    "row.txt": lambda path, data: np.savetxt(path, [data]),
}


@pytest.mark.parametrize("name", LOG_WRITERS)
def test_load_outcomes_reads_numpy_and_pandas_logs(name):
    LOG_WRITERS[name](name, [1, 0, 1])
    assert load_outcomes(name, APPLES).tolist() == [1, 0, 1]
    for log in [np.nan, 0, 1], [1, np.nan, 0], [1, 0, np.nan]:
        LOG_WRITERS[name](name, log)
        with pytest.raises(ValueError, match=r"line \d: (an empty cell|'nan') is not an outcome"):
            load_outcomes(name, APPLES)


@pytest.mark.parametrize(
    "content",
    [
        '"x"\n"1" 1\n"2" 0\n"3" 1\n',
        '"x"\n"good"\n"rotten"\n"good"\n',
        '"","x"\n"1","good"\n"2","rotten"\n"3","good"\n',
        '"day" "outcome"\n"1" 5 1\n"2" 6 0\n"3" 7 1\n',
        ",0\n2024-01-02,1\n2024-01-05,0\n2024-01-09,1\n",
        "0\ngood\nrotten\ngood\n",
        "0\n1.0\n0.0\n1.0\n",
        "1;\n0;\n1;\n",
        "outcome\r\r\n1\r\r\n0\r\r\n1\r\r\n",
    ],
)
def test_load_outcomes_reads_r_and_other_logs(content):
    assert load_outcomes(write_text("log.csv", content), APPLES).tolist() == [1, 0, 1]


def test_load_outcomes_skips_sheet_of_notes():
    with pd.ExcelWriter("log.xlsx") as workbook:
        pd.Series(["Logged by me"]).to_excel(workbook, sheet_name="Read me", index=False, header=False)
        pd.Series(["good", "rotten"]).to_excel(workbook, index=False, header=False)
    assert load_outcomes("log.xlsx", APPLES).tolist() == [1, 0]


def test_load_outcomes_rejects_blank_line_as_missing_value():
    with pytest.raises(ValueError, match="line 3: an empty cell"):
        load_outcomes(write_text("log.csv", "outcome\n0\n\n1\n1\n"), APPLES)


def test_load_outcomes_does_not_split_names_at_spaces():
    game = Game([[0, 1]], [[0, 1]], outcomes=["very good", "good"])
    assert load_outcomes(write_text("log.csv", "good\nvery good\nvery good\n"), game).tolist() == [1, 0, 0]
