"""The read, write and edit tools: encodings, line endings, read-before-write checks and images."""

import base64
import os
import random
import stat
import tracemalloc

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from dsh_cli.core.records import ToolResult
from dsh_cli.textfile.document import TextDocument
from dsh_cli.textfile.line_matcher import LineMatcher
from dsh_cli.textfile.reading import read_page
from dsh_cli.textfile.replace import replace_content, replace_text
from tests.support.fake_model_server import ScriptedReply
from tests.support.harness import call_bash, call_tool, combine_calls

READ_CALL = call_tool("read", file_path="a")
PNG_BASE64 = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
PNG_BYTES = base64.b64decode(PNG_BASE64)
LINES_WITH_ENDINGS = st.lists(
    st.tuples(st.sampled_from([b"", b"x", b"\xe9 ", b"\xc3\xa9"]), st.sampled_from([b"\n", b"\r\n"]))
)
SINGLE_LETTER_LINES = st.lists(st.sampled_from("abcdefghijklmnopqrstuvwxyz"), min_size=90, max_size=160)


def call_edit(old_string, new_string, **arguments):
    return call_tool("edit", file_path="a", old_string=old_string, new_string=new_string, **arguments)


def call_write(content):
    return call_tool("write", file_path="a", content=content)


@pytest.mark.parametrize(
    ("original", "tool_call", "expected"),
    [
        (b"p\r\nq\r\nr\n", call_edit("p\nq", "p\nQ"), b"p\r\nQ\r\nr\n"),
        (b"p\r\nq\nr\r\ns\n", call_edit("p\nq\nr\ns", "new\np\nq\nR\ns"), b"new\r\np\r\nq\nR\r\ns\n"),
        (b"p\r\nq", call_edit("q", "q\nr"), b"p\r\nq\r\nr"),
        (b"p\r\nq\r\n", call_edit("\nq", "\nr"), b"p\r\nr\r\n"),
        (b"p\r\nq\r\n", call_edit("\r\n", "\n", replace_all=True), b"p\nq\n"),
        (b"p\r\nq\nr\r\n", call_write("p\nq\nr\ns\n"), b"p\r\nq\nr\r\ns\r\n"),
        (b"\xef\xbb\xbfk=1\n", call_edit("k=1", "k=é"), "\ufeffk=é\n".encode()),
        (b"\xef\xbb\xbfk=1\n", call_write("k=2\n"), b"\xef\xbb\xbfk=2\n"),
        (b"\xef\xbb\xbfk=1\n", call_write("\ufeffk=2\n"), b"\xef\xbb\xbfk=2\n"),
        (
            "\ufeffk=1\r\n中\r\n".encode("utf-16-le"),
            call_edit("1\n中", "2\n文"),
            "\ufeffk=2\r\n文\r\n".encode("utf-16-le"),
        ),
        (b"k=1\n# caf\xe9\n", call_edit("k=1", "k=2"), b"k=2\n# caf\xe9\n"),
        ("k=1 # 文件\n".encode("gbk"), call_edit("k=1", "k=2"), "k=2 # 文件\n".encode("gbk")),
        (b"# caf\xe9 1\n", call_edit(r"caf\xe9 1", r"caf\xe9 2"), b"# caf\xe9 2\n"),
        (b"# caf\xe9\n", call_write("# caf\\xe9\nmore\n"), b"# caf\xe9\nmore\n"),
        (b"x x x", call_edit("x", r"\1$0", replace_all=True), rb"\1$0 \1$0 \1$0"),
        ("p\u2028q\x0cr\n".encode(), call_edit("r", "s"), "p\u2028q\x0cs\n".encode()),
    ],
)
def test_edit_and_write_change_only_the_targeted_bytes(harness, original, tool_call, expected):
    path = harness.write_file("a", original)
    harness.run_successful_turn(READ_CALL, tool_call)
    assert path.read_bytes() == expected


@pytest.mark.parametrize(
    ("original", "tool_call", "expected_error"),
    [
        (b"k=1 # caf\xe9\n", call_edit("k=1", "k='ü'"), "not UTF-8"),
        (b"k=1 # caf\xe9\n", call_write("k='ü'\n"), "not UTF-8"),
        (b"# coding: latin-1\nk=1\n", call_edit("k=1", "k='ü'"), "not UTF-8"),
        ("表\n".encode("shift_jis"), call_edit("\\", "/"), "two-byte"),
        (b"\xe9 and \\xe9\n", call_write("\\xe9\n"), "both as a byte and as literal text"),
        (b"k\nk\n", call_edit("k", "j"), "lines 1 and 2"),
        (b"aaa", call_edit("aa", "b"), "more than once"),
        (b"k\n", call_edit("", "j"), "old_string must not be empty"),
        (b"def total(rows):\n\treturn sum(rows)\n", call_edit("    return sum(rows)", "x"), "2: \treturn sum(rows)"),
        (b"one\nlimit = compute(a, b)\n", call_edit("limit = compute(a,b)", "x"), "2: limit = compute(a, b)"),
    ],
)
def test_ambiguous_or_invalid_change_is_rejected_with_a_reason(harness, original, tool_call, expected_error):
    path = harness.write_file("a", original)
    _, result = harness.run_successful_turn(READ_CALL, tool_call)
    assert result.startswith("Error:")
    assert expected_error in result
    assert path.read_bytes() == original


@settings(derandomize=True, deadline=None, database=None)
@given(LINES_WITH_ENDINGS, st.data())
def test_multiline_edit_preserves_every_line_ending(lines, data):
    assume(lines)
    numbered_lines = [(b"<%d>%s" % (index, text), ending) for index, (text, ending) in enumerate(lines)]
    first_index, target_index, last_index = sorted(data.draw(st.integers(0, len(lines) - 1)) for _ in range(3))
    original = b"".join(text + ending for text, ending in numbered_lines)
    document = TextDocument.from_bytes(original)

    old_bytes = b"\n".join(text for text, _ in numbered_lines[first_index : last_index + 1])
    old_string = old_bytes.decode(errors="backslashreplace")
    new_string = old_string.replace(f"<{target_index}>", "changed")
    edited_text, _ = replace_text(document, old_string, new_string, replace_all=False)
    assert document.encode(edited_text) == original.replace(b"<%d>" % target_index, b"changed")

    normalized_text = original.replace(b"\r", b"").decode(errors="backslashreplace")
    assert document.encode(replace_content(document, normalized_text)) == original


@pytest.mark.parametrize("mode", [0o755, 0o600])
def test_symlinks_hard_links_and_permissions_are_preserved(harness, mode):
    target_path = harness.write_file("target", "one\n")
    target_path.chmod(mode)
    symlink_path = harness.cwd / "a"
    symlink_path.symlink_to("target")
    harness.run_successful_turn(READ_CALL, call_edit("one", "two"))
    assert target_path.read_text() == "two\n"
    assert stat.S_IMODE(target_path.stat().st_mode) == mode
    assert symlink_path.is_symlink()

    hard_link_path = harness.cwd / "hard-link"
    hard_link_path.hardlink_to(target_path)
    harness.run_successful_turn(READ_CALL, call_write("3\n"))
    assert hard_link_path.read_text() == "3\n"
    assert not list(harness.cwd.glob("*.tmp"))


def test_change_to_a_read_only_file_is_rejected(harness):
    path = harness.write_file("a", "one\n")
    path.chmod(0o444)
    (harness.cwd / "link").symlink_to("a")
    _, edit_result, write_result = harness.run_successful_turn(
        READ_CALL, call_edit("one", "two"), call_tool("write", file_path="link", content="two")
    )
    assert "is read-only" in edit_result
    assert "is read-only" in write_result
    assert path.read_text() == "one\n"


def test_change_requires_a_read_of_the_current_content(harness):
    path = harness.write_file("a", "one\n")
    unread_write_result, unread_edit_result, _, _, stale_write_result, stale_edit_result = harness.run_successful_turn(
        call_write("x"),
        call_edit("one", "x"),
        READ_CALL,
        call_bash("echo two > a"),
        call_write("x"),
        call_edit("two", "x"),
    )
    assert "you have not read it" in unread_write_result
    assert "you have not read it" in unread_edit_result
    assert "has changed since you read it" in stale_write_result
    assert "has changed since you read it" in stale_edit_result
    assert path.read_text() == "two\n"


def test_read_stays_valid_after_touch_resume_and_own_edits(harness):
    path = harness.write_file("a", "one\ntwo\n")
    harness.run_successful_turn(READ_CALL, call_bash("touch a"))
    harness.run_successful_turn(combine_calls(call_edit("one", "1"), call_edit("two", "2")), resume=True)
    assert path.read_text() == "1\n2\n"
    assert harness.get_events(ToolResult)[-1].display == "@@ line 1\n 1\n-two\n+2"


def test_write_creates_parent_directories(harness):
    harness.run_successful_turn(call_tool("write", file_path="new/nested/é.txt", content="hi"))
    assert (harness.cwd / "new/nested/é.txt").read_text() == "hi"


def test_read_paginates_and_truncates_long_lines(harness):
    harness.write_file("a", "".join(f"row {line_number}\r\n" for line_number in range(1, 3001)) + "y" * 5000)
    page_calls = [call_tool("read", file_path="a", offset=offset, limit=2) for offset in (10, 3001, 3002)]
    default_page, middle_page, last_page, out_of_range_result = harness.run_successful_turn(READ_CALL, *page_calls)
    assert default_page.endswith("2000: row 2000\n[More lines follow: read from offset 2001.]")
    assert middle_page == "10: row 10\n11: row 11\n[More lines follow: read from offset 12.]"
    assert last_page.startswith("3001: yyy")
    assert "line truncated" in last_page
    assert len(last_page) < 2100
    assert "only 3,001 lines" in out_of_range_result


def test_read_of_a_large_file_uses_bounded_ram(tmp_path):
    path = tmp_path / "large"
    path.write_bytes(b"x" * 30_000_000 + b"\n" + b"0123456789\n" * 2_000_000 + b"the end\n")
    tracemalloc.start()
    page = read_page(path, 2_000_002, 5, supports_images=False)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert page.text == "2000002: the end"
    assert peak_bytes < 5_000_000


def test_read_of_an_unreadable_path_reports_the_reason(harness):
    harness.write_file("binary", b"\x7fELF\0\0")
    os.mkfifo(harness.cwd / "pipe")
    expected_errors = {
        "binary": "is a binary file",
        "pipe": "is not a regular file",
        ".": "is a directory",
        "missing": "does not exist",
    }
    read_calls = [call_tool("read", file_path=file_path) for file_path in expected_errors]
    results = harness.run_successful_turn(combine_calls(*read_calls))
    for result, expected_error in zip(results, expected_errors.values(), strict=True):
        assert result.startswith("Error:")
        assert expected_error in result


def test_images_are_sent_only_to_models_that_support_them(harness):
    harness.write_file("a", PNG_BYTES)
    (content_parts,) = harness.run_successful_turn(READ_CALL)
    assert content_parts[1]["image_url"]["url"] == f"data:image/png;base64,{PNG_BASE64}"
    (result,) = harness.run_successful_turn(READ_CALL, model="deepseek-v4-pro")
    assert "does not support images" in result


def test_non_deepseek_server_receives_images_in_a_user_message_after_the_tool_results(harness):
    harness.write_file("a", PNG_BYTES)
    harness.server.strict = False
    harness.configure_entry("llm-deepseek", imageModels=["vision-model"])
    reply = combine_calls(READ_CALL, call_bash("true"))
    harness.run_successful_turn(reply, base_url=harness.server.url, model="vision-model")
    last_request = harness.requests[-1]
    assert [message["role"] for message in last_request.messages[-3:]] == ["tool", "tool", "user"]
    assert last_request.last_content[1]["type"] == "image_url"


def test_turn_continues_after_the_server_rejects_an_image(harness):
    harness.write_file("a", PNG_BYTES)
    (result,) = harness.run_successful_turn(READ_CALL, ScriptedReply("Cannot decode the image", status_code=400))
    assert "withheld" in result


@pytest.mark.parametrize(
    "error_reply",
    [ScriptedReply("Too large", status_code=413), ScriptedReply("maximum context length is 9000", status_code=400)],
)
def test_image_is_removed_when_the_request_is_too_large(harness, error_reply):
    harness.write_file("a", PNG_BYTES)
    (result,) = harness.run_successful_turn(READ_CALL, error_reply)
    assert "read a smaller copy" in result


def test_new_byte_escape_in_a_non_utf8_file_is_rejected(harness):
    path = harness.write_file("a", b"caf\xe9\n")
    _, result = harness.run_successful_turn(READ_CALL, call_edit(r"caf\xe9", r"cr\xe8me"))
    assert "could mean a byte or literal text" in result
    assert path.read_bytes() == b"caf\xe9\n"


def test_write_of_identical_text_reports_that_the_file_is_unchanged(harness):
    harness.write_file("a", "one\r\n")
    _, result = harness.run_successful_turn(READ_CALL, call_write("one\n"))
    assert "a is unchanged" in result


def test_large_rewrite_preserves_existing_line_endings():
    def build_line(index):
        if index % 50 == 0:
            return f"row {index}"
        return "}" if index % 2 else f"old {index % 7}"

    line_endings = random.Random(1).choices(["\n", "\r\n"], k=30_000)
    original = "".join(build_line(index) + ending for index, ending in enumerate(line_endings))
    expected = original.replace("old", "fresh")
    new_content = "new\n" + expected.replace("\r", "")
    result = replace_content(TextDocument.from_bytes(original.encode()), new_content)
    _, _, text_after_first_line = result.partition("\n")
    assert text_after_first_line == expected


@given(SINGLE_LETTER_LINES, SINGLE_LETTER_LINES)
@settings(derandomize=True, max_examples=30, deadline=None)
def test_line_matcher_opcodes_reconstruct_the_new_lines(old_lines, new_lines):
    reconstructed_lines = []
    for tag, old_start, old_end, new_start, new_end in LineMatcher(old_lines, new_lines).get_opcodes():
        if tag == "equal":
            reconstructed_lines += old_lines[old_start:old_end]
        else:
            reconstructed_lines += new_lines[new_start:new_end]
    assert reconstructed_lines == new_lines


def test_failed_edit_reports_the_closest_match_at_the_end_of_a_large_file(harness):
    harness.write_file("a", "filler line\n" * 400_000 + "total_price = compute(1)\n")
    _, result = harness.run_successful_turn(READ_CALL, call_edit("total_price = compute(2)", "x"))
    assert "400001: total_price" in result


def test_read_accepts_a_leading_tilde_in_a_file_name_and_null_optional_arguments(harness):
    harness.write_file("~lock.txt", "locked\n")
    read_call = call_tool("read", file_path="~lock.txt", offset=None, limit=None)
    assert harness.run_successful_turn(read_call) == ["1: locked"]
