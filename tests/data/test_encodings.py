"""Every text file of the user is decoded by one function, which says so when the file is not UTF-8."""

import subprocess
import sys

import pytest

from harness.data.readers.text import open_text
from harness.recipe.document import read_document
from harness.recipe.encoding import read_text
from netprobe.support.errors import InputError
from tests.data.rig import chat, json_lines

TEXTS = {
    "gbk": ("店里几点开门？", "早上八点，周日休息。"),
    "gb18030": ("肯尼亚的首都是哪里？", "内罗毕。😀"),
    "big5": ("請問臺灣的天氣怎麼樣", "今天很熱"),
    "cp949": ("오늘 날씨가 어때요?", "오늘은 아주 덥습니다."),
    "cp932": ("今日の天気はどうですか", "とても暑いです"),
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


@pytest.mark.parametrize("word", ["好", "差", "训练", "训练 模型", "酒店太差了。", "很糟糕的酒店"])
def test_a_few_bytes_of_gbk_are_read_as_gbk(tmp_path, word):
    assert read(tmp_path / "data", f"{word},1\n".encode("gbk"))[0] == f"{word},1\n"


def test_utf8_and_a_named_encoding_get_no_warning_and_a_byte_order_mark_wins(tmp_path):
    assert read(tmp_path / "data", "你好".encode()) == ("你好", [])
    assert read(tmp_path / "data", "你好".encode("cp950"), encoding="big5") == ("你好", [])
    assert read(tmp_path / "data", "你好".encode("utf-8-sig"), encoding="big5") == ("你好", [])


def test_a_damaged_utf8_file_is_not_taken_for_another_encoding(tmp_path):
    with pytest.raises(InputError, match=":2: these bytes are not UTF-8"):
        read(tmp_path / "data", "你好世界\n".encode() + "早上".encode()[:-1] + b"\n")


@pytest.mark.parametrize("text", ["naïve façade", "it’s a dog’s life"])
def test_western_text_is_not_taken_for_chinese(tmp_path, text):
    with pytest.raises(InputError, match=r"not UTF-8.*data\.encoding"):
        read(tmp_path / "data", text.encode("cp1252"))


def test_a_recipe_that_is_not_utf8_gets_a_warning_and_one_that_is_needs_no_detector(tmp_path):
    (recipe := tmp_path / "r.yaml").write_bytes("name: 训练\n".encode("gbk"))
    document = read_document(recipe)
    assert document.values == {"name": "训练"} and "GB18030" in document.warnings[0]
    recipe.write_bytes("name: 训练\ncommand: a\n".encode())
    script = f"import sys, harness.cli.start as s; s.assemble({str(recipe)!r}); print(*sys.modules)"
    assert b"charset_normalizer" not in subprocess.check_output([sys.executable, "-c", script])
