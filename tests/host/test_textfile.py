"""Files and logs in each encoding that people's editors and tools write."""

import io
import os
import sys

import pytest

from opcache.cli.text import show
from opcache.host.textfile import decoded_output, in_utf8, read_text
from opcache.model.errors import UsageError

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
# Statistical detectors misread several of these.
SHORT = ["", 'store = "/data/é"\n', "jobs=4#°\n", "jobs=4#€\n", '# кэш\ncompile = "never"\n', "a: 配置😀"]


@pytest.mark.parametrize("encoding", UNICODE)
@pytest.mark.parametrize("text", SHORT)
def test_a_short_file_is_read_exactly(tmp_path, text, encoding):
    (tmp_path / "file").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_text(str(tmp_path / "file")) == text


@pytest.mark.parametrize("name", ["café".encode("cp1252"), "配置".encode("gbk"), "データ".encode("shift_jis")])
@pytest.mark.parametrize("end", [b"", b"\n"])
def test_a_path_in_a_legacy_encoding_still_names_its_file(tmp_path, name, end):
    (tmp_path / "file").write_bytes(b"deepspeed: " + name + end)
    assert os.fsencode(read_text(str(tmp_path / "file")).split()[1]) == name


@pytest.mark.parametrize("data", [bytes(64), b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", b"\x08" + bytes(7) + b'{"a": 1}'])
def test_a_binary_file_is_refused(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(UsageError, match="not a text file"):
        read_text(str(tmp_path / "file"))


@pytest.mark.parametrize("encoding", UNICODE)
def test_a_block_may_end_inside_a_character(encoding):
    text = "step 1 😀 错误\n" * 20
    data = text.encode(encoding)
    assert b"".join(in_utf8(data[at : at + 7] for at in range(0, len(data), 7))) == text.encode()


def test_utf_16_that_was_cut_short_is_read_as_far_as_it_goes():
    assert b"".join(in_utf8(iter(["error: x".encode("utf-16")[:-1]]))).startswith(b"error: ")


@pytest.mark.parametrize("start", [bytes(999), bytes(5000), b"\x02\0\0\0\0\0\0\x2a", b"\xff\xc3"])
def test_a_hole_or_junk_does_not_make_a_log_utf_16(start):
    assert b"".join(in_utf8(iter([start + b"error: x\n"]))) == start + b"error: x\n"


@pytest.mark.parametrize("encoding", ["utf-8", "gbk"])
@pytest.mark.parametrize("line", ["ld: 找不到 -laio", "\x1b[01m\x1b[Ka.c:1:\x1b[m 错误", "# coding: gbk\n权限不够"])
def test_a_line_of_a_log_may_be_utf_8_or_gbk(line, encoding):
    assert decoded_output(line.encode(encoding)) == line


@pytest.mark.parametrize("line", SHORT)
def test_valid_utf_8_is_never_taken_for_gbk(line):
    assert decoded_output(line.encode()) == line


def test_a_broken_byte_spoils_only_itself():
    assert decoded_output("é".encode() + b"\xff error") == "é\ufffd error"


def test_what_stdout_cannot_encode_is_spelled_out(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    show("café")
    assert sys.stdout.buffer.getvalue() == b"caf\\xe9\n"
