"""A CSV file gives the same rows however it was saved, or a message that names the cause."""

import csv
import gzip
import itertools
import zipfile

import numpy as np
import pandas as pd
import pytest
from helpers import blobs

import ucl_fast as uf
from ucl_fast.cli import main
from ucl_fast.data.open import open_source

CLEAN = "e0,e1,label\n0.5,-1250.5,Größe\n2,3.25,café\n"
EXPECTED = [[0.5, -1250.5], [2, 3.25]], ["Größe", "café"]
WESTERN = (
    "Größe café Öl Äpfel crème élève niño São maçã ação smørrebrød Ål naïve œuf jalapeño città "
    "“x” 5€ l\N{RIGHT SINGLE QUOTATION MARK}été µm 20°C m² Þór Éclair weiß créée jää é ¿qué? "
    "Škoda «été» ÜBERGRÖßE Acme® £5 ±1"
)


@pytest.fixture
def read(tmp_path):
    def contents(content, name="a.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        source = open_source(tmp_path / name)
        rows = source.files or source.read(slice(None), None).tolist()
        return rows, source.label_cells() if source.has_labels else None

    return contents


@pytest.mark.parametrize(
    "encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]
)
def test_names_in_short_files_come_out_right(read, encoding):
    for name, separator in itertools.product(WESTERN.split(), ",;\t"):
        text = f"path,label\r\na.png,{name}\r\n".replace(",", separator)
        assert read(text.encode(encoding)) == (["a.png"], [name])


def test_the_only_accent_may_come_late(read):
    text = "path,label\n" + "some/folder/of/pictures/a.png,cat\n" * 10_000 + "b.png,café\n"
    for encoding in ("cp1252", "utf-8"):
        assert read(text.encode(encoding))[1][-1] == "café"


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("кошка", "cp1251"),
        ("σκύλος", "cp1253"),
        ("自動車", "gbk"),
        ("りんご", "shift_jis"),
        ("고양이", "euc_kr"),
    ],
)
def test_the_code_page_of_another_script_is_refused(read, name, encoding):
    with pytest.raises(ValueError, match="save it as CSV in UTF-8"):
        read(f"path,label\na.png,{name}\n".encode(encoding))


def test_a_file_that_is_no_text_is_refused(read):
    with pytest.raises(ValueError, match="save it as CSV in UTF-8"):
        read(bytes(range(256)) * 4)


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize(
    "text",
    [
        "sep=,\n" + CLEAN,
        "My table\n" + CLEAN,
        "Embeddings,,\n,,\n" + CLEAN,
        'A 12" title; of, sorts\nExported,2024\nFile,export.csv\n\n' + CLEAN,
        "Features,,Target\n" + CLEAN,
        "# " + CLEAN,
        "```csv\n" + CLEAN + "```\n",
        CLEAN.replace("label\n", "label\n[mm],-,\n"),
        CLEAN.replace("\n2,", "\ne0,e1,label\n2,"),
        CLEAN + "2.5,-1247.25,Total\n",
        CLEAN.replace("\n", "\r"),
        "Title\n" + CLEAN.replace("e0,e1", "0,1"),
    ],
)
def test_what_surrounds_the_table_is_not_read(read, text, separator):
    assert read(text.replace(",", separator)) == EXPECTED


def test_rows_that_only_resemble_a_header_or_totals_are_read(read):
    assert read("path,kind\na.png,image\nb.png,file\n") == (["a.png", "b.png"], None)
    assert read("Images\npath,label\na.png,image\n") == (["a.png"], ["image"])
    assert read("path\na b.png\n") == (["a b.png"], None)
    assert read(",0,1\n0,1,2\n1,5,6\n") == ([[1, 2], [5, 6]], None)
    assert read("id;embedding\n7;[5,0,1,7]\n") == ([[5, 0, 1, 7]], None)
    assert read(CLEAN + "9,9,total\n")[1] == ["Größe", "café", "total"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.png,cat\npath,label\nb.png,dog\n", "a row of data in line 1"),
        ("a,b,c\n7,7,7\n1,2,3\n4,5,6\n", "has the columns 'a', 'b', 'c'"),
        ('path,label\na.png,"cat\nb.png,"dog"\n', "from line 2 on"),
        ("", "is empty"),
    ],
)
def test_rows_are_not_lost_in_silence(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


@pytest.mark.parametrize(
    "name", ["a.csv.gz", "a.CSV.GZ", "a.csv.bz2", "a.tsv.xz", "a.csv.zip", "a.txt"]
)
def test_compressed_files_and_other_suffixes(tmp_path, read, name):
    frame = pd.DataFrame(EXPECTED[0]).add_prefix("e").assign(label=EXPECTED[1])
    frame.to_csv(tmp_path / name, sep="\t", encoding="cp1252")
    assert read((tmp_path / name).read_bytes(), name) == EXPECTED


def test_archives_that_hold_no_one_table(tmp_path, read):
    for content in (gzip.compress(CLEAN.encode())[:-12], CLEAN):
        with pytest.raises(ValueError, match=r"a\.csv\.gz cannot be read"):
            read(content, "a.csv.gz")
    with zipfile.ZipFile(tmp_path / "a.csv.zip", "w") as archive:
        archive.writestr("train.csv", CLEAN), archive.writestr("test.csv", CLEAN)
    with pytest.raises(ValueError, match="holds 2 files"):
        open_source(tmp_path / "a.csv.zip")


@pytest.mark.parametrize(
    ("row", "values"),
    [
        ('"1,234",2.5', [1234, 2.5]),
        ('"1,234,567",5', [1234567, 5]),
        ('"1,234","2,5"', [1.234, 2.5]),
        ('"0,234",5', [0.234, 5]),
        ("1.234,5", [1.234, 5]),
        ("1,234;5", [1.234, 5]),
        ("1.234;2,5", [1234, 2.5]),
        ("1.234;2.345", [1.234, 2.345]),
        ("1.234,5;1,5E-1", [1234.5, 0.15]),
        ("1\N{NO-BREAK SPACE}234,5;1'000", [1234.5, 1000]),
        ("(1.5),2.5-", [-1.5, -2.5]),
        ("\N{MINUS SIGN}1.5,\N{FULLWIDTH DIGIT TWO}", [-1.5, 2]),
    ],
)
def test_one_decimal_mark_holds_for_the_table(read, row, values):
    header = "e0;e1\n" if ";" in row else "e0,e1\n"
    assert read(header + row)[0] == [np.float32(values).tolist()]


def test_a_later_row_decides_the_decimal_mark(read):
    assert read('e0,e1\n"1,234",1\n2,2.5\n')[0] == [[1234, 1], [2, 2.5]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('e0,e1\n1,2\n"1,234",5', "'1,234' in row 1.*thousands or decimals"),
        ("e0\te1\n1,234\t5", "thousands or decimals"),
        ("e0;e1\n1.234;987", "thousands or decimals"),
        ("e0;e1\n1,234;1.234", "thousands or decimals"),
        ("e0;e1\n1,5;1\n2.5;1", "'1,5' in row 0 and '2.5' in row 1"),
        ("e0,e1\n1_0,2", "no number in row 0"),
        ("e0,e1\n1 2,2", "no number in row 0"),
        ("e0,e1\n(-1),2", "no number in row 0"),
        ('embedding\n"[1,234, 2.5]"', "some may be within numbers"),
        ('embedding\n"[1,,2]"', "no number in row 0"),
        ("embedding\n[1. 2. ... 8. 9.]", "cut short"),
    ],
)
def test_numbers_that_cannot_be_told_are_refused(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


@pytest.mark.parametrize(
    "cell",
    [
        "[0.5,-2,3]",
        "[ 0.5 -2.\n  3. ]",
        "[0,5; -2; 3]",
        "[0,5 -2 3]",
        "0.5 -2 3",
        "0.5,-2,3",
        "{0.5,-2,3}",
        "(0.5, -2, 3)",
        "[np.float32(0.5), np.float32(-2.0), np.float32(3.0)]",
        "tensor([0.5, -2.0, 3.0], device='cuda:0')",
    ],
)
def test_an_embedding_in_one_cell(read, cell):
    assert read(f'embedding,label\n"{cell}",cat\n') == ([[0.5, -2, 3]], ["cat"])


def test_a_cell_of_any_length_is_read_and_the_csv_module_keeps_its_limit(read):
    x = np.random.default_rng(0).normal(size=(2, 50_000)).astype(np.float32).tolist()
    assert read(pd.DataFrame({"embedding": x}).to_csv(index=False))[0] == x
    assert csv.field_size_limit() == 131_072


def test_the_commands_read_such_a_file_as_they_read_a_clean_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = blobs([0, 1], 30)
    table = pd.DataFrame(x).add_prefix("e").assign(label=np.array(["Größe", "café"])[y])
    table.to_csv("clean.csv", index=False)
    text = "sep=;\nWeek 12\n" + table.assign(weight=1.5).to_csv(sep=";", decimal=",")
    (tmp_path / "odd.csv.gz").write_bytes(gzip.compress(text.encode("cp1252")))
    results = []
    for model, *given in (["a", "clean.csv"], ["b", "odd.csv.gz", "--input-column", "e*"]):
        assert main(["learn", model, *given]) == main(["predict", model, *given]) == 0
        assert main(["evaluate", model, *given]) == 0
        assert {*uf.Learner.load(model).names.values()} == {"Größe", "café"}
        results.append((tmp_path / "predictions.csv").read_bytes())
    assert results[0] == results[1]
