"""Every text file of the user is decoded by one function, which says so when the file is not UTF-8."""

import subprocess
import sys
from pathlib import Path

import pytest

from harness.data.readers.text import open_text
from harness.recipe.document import read_document
from harness.recipe.encoding import read_text
from netprobe.support.errors import InputError
from tests.data.reading import read_file, suggested
from tests.data.rig import chat, json_lines

TEXTS = {
    "gbk": ("店里几点开门？", "早上八点，周日休息。"),
    "gb18030": ("肯尼亚的首都是哪里？", "内罗毕。😀"),
    "big5": ("請問臺灣的天氣怎麼樣", "今天很熱"),
    "cp949": ("오늘 날씨가 어때요?", "오늘은 아주 덥습니다."),
    "cp932": ("今日の天気はどうですか", "とても暑いです"),
    "euc-jp": ("今日の天気はどうですか", "とても暑いです"),
    **dict.fromkeys(("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"), ("你好😀", "Hello")),
}


def read(path, content, **options):
    path.write_bytes(content)
    with open_text(str(path), **options) as file:
        return "".join(file.lines()), file.warnings


@pytest.mark.parametrize("records", [1, 3000])
@pytest.mark.parametrize("encoding", TEXTS)
def test_a_file_is_read_in_its_encoding_and_the_user_is_told(tmp_path, encoding, records):
    text = json_lines([chat(*TEXTS[encoding])] * records)
    found, [warning] = read(tmp_path / "data", text.encode(encoding))
    assert found == text == read_text(tmp_path / "data")
    assert "was read as" in warning and "data.encoding" in warning


@pytest.mark.parametrize(
    ("encoding", "words"),
    [("gbk", "好"), ("gbk", "训练 模型"), ("big5", "謝謝"), ("big5", "你好嗎"), ("cp1252", "it’s a naïve dog")],
)
def test_a_few_words_are_not_guessed_and_the_message_shows_the_right_reading(tmp_path, encoding, words):
    text = json_lines([chat("a", "b"), chat(words, "ok")])
    with pytest.raises(InputError, match=":2: these bytes are not UTF-8") as error:
        read(tmp_path / "data", text.encode(encoding))
    line = next(line for line in str(error.value).splitlines() if words in line)
    assert read(tmp_path / "data", text.encode(encoding), **suggested(line)[0]) == (text, [])
    with pytest.raises(UnicodeError):
        read_text(tmp_path / "data")


def test_euc_jp_is_not_taken_for_chinese():
    [first, *_], _ = read_file(Path(__file__).parent / "cases/euc-jp.jsonl")
    assert first.messages[0]["content"].startswith("今日は天気が")


@pytest.mark.parametrize("text", ["a +AGE- b +ZeVnLIqe- c", "a~{<:Ky~}", "\x1b[31mred\x1b[0m"])
def test_ascii_that_looks_like_another_encoding_stays_as_it_is(tmp_path, text):
    assert read(tmp_path / "data", text.encode()) == (text, [])


def test_other_bytes_far_into_a_file_stop_the_job_with_a_sample(tmp_path):
    content = ("plain words\n" * 50_000 + "last 店里几点开门\n").encode("gbk")
    with pytest.raises(InputError, match=":50001: these bytes are not UTF-8: 'last ") as error:
        read(tmp_path / "data", content)
    assert read(tmp_path / "data", content, **suggested(str(error.value))[0])[0] == content.decode("gbk")


def test_utf8_and_a_named_encoding_get_no_warning_and_a_byte_order_mark_wins(tmp_path):
    assert read(tmp_path / "data", "你好".encode()) == ("你好", [])
    assert read(tmp_path / "data", "你好".encode("cp950"), encoding="big5") == ("你好", [])
    assert read(tmp_path / "data", "你好".encode("utf-8-sig"), encoding="big5") == ("你好", [])


def test_a_damaged_utf8_file_is_not_taken_for_another_encoding(tmp_path):
    with pytest.raises(InputError, match=":2: these bytes are not UTF-8"):
        read(tmp_path / "data", "你好世界\n".encode() + "早上".encode()[:-1] + b"\n")


@pytest.mark.parametrize("text", ["naïve façade", "it’s a dog’s life"])
def test_western_text_is_not_taken_for_chinese(tmp_path, text):
    with pytest.raises(InputError, match=r"(?s)not UTF-8.*data\.encoding"):
        read(tmp_path / "data", text.encode("cp1252"))


def test_a_recipe_that_is_not_utf8_gets_a_warning_and_one_that_is_needs_no_detector(tmp_path):
    (recipe := tmp_path / "r.yaml").write_bytes("name: 训练\n".encode("gbk"))
    document = read_document(recipe)
    assert document.values == {"name": "训练"} and "GB18030" in document.warnings[0]
    recipe.write_bytes("name: 训练\ncommand: a\n".encode())
    script = f"import sys, harness.cli.start as s; s.assemble({str(recipe)!r}); print(*sys.modules)"
    assert b"chardet" not in subprocess.check_output([sys.executable, "-c", script])
