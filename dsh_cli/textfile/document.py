"""Lossless conversion between a file's bytes and text."""

import codecs
import re
from dataclasses import dataclass

from dsh_cli.core.errors import ToolError

_BOM_ENCODINGS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (b"", "utf-8"),
)
_RAW_BYTE = re.compile("[\udc80-\udcff]")
_BYTE_ESCAPE = re.compile(r"\\x([89a-f][0-9a-f])")
_NON_UTF8_DECLARATION = re.compile(
    r"""\A(?:.*\n)?(?:#.*coding[:=] *|<\?xml.*encoding=["'])(?!utf-?8)[\w-]+""", re.IGNORECASE
)


def detect_bom_and_encoding(header: bytes) -> tuple[bytes, str]:
    """Return the byte order mark at the start of `header` and its encoding. Without a mark, assume UTF-8."""
    return next((bom, encoding) for bom, encoding in _BOM_ENCODINGS if header.startswith(bom))


@dataclass(frozen=True)
class TextDocument:
    """Decoded file content. An invalid UTF-8 byte is stored as a lone surrogate, and shown to the model as `\\xNN`."""

    text: str = ""
    bom: bytes = b""
    encoding: str = "utf-8"
    has_legacy_encoding: bool = False  # The file uses an unidentified 8-bit or multibyte encoding.

    @classmethod
    def from_bytes(cls, data: bytes) -> TextDocument:
        bom, encoding = detect_bom_and_encoding(data)
        body = memoryview(data)[len(bom) :]
        try:
            text = str(body, encoding)
        except UnicodeError:
            if encoding != "utf-8":
                raise ToolError(
                    f"The file has a {encoding} byte order mark but is not valid {encoding}. Repair it with bash."
                ) from None
            return cls(str(body, encoding, "surrogateescape"), bom, encoding, has_legacy_encoding=True)
        declares_legacy_encoding = not bom and text.isascii() and bool(_NON_UTF8_DECLARATION.match(text[:400]))
        return cls(text, bom, encoding, declares_legacy_encoding)

    def encode(self, text: str) -> bytes:
        """Encode `text` with this document's byte order mark and encoding."""
        return self.bom + text.encode(self.encoding, "surrogateescape")

    def unescape_raw_bytes(self, text: str) -> str:
        """Convert each `\\xNN` that the model copied from a read result back to its byte.

        Raise ToolError if an escape in `text` could mean either a byte or literal text.
        """
        if not self.has_legacy_encoding:
            return text
        replacements = {}
        for escape in {match[0] for match in _BYTE_ESCAPE.finditer(text)}:
            raw_byte = chr(0xDC00 + int(escape[2:], 16))
            occurs_as_byte = raw_byte in self.text
            occurs_as_text = escape in self.text
            if occurs_as_byte and occurs_as_text:
                raise ToolError(
                    f"{escape} occurs in this file both as a byte and as literal text. Edit around it, or use bash."
                )
            if not occurs_as_byte and not occurs_as_text and _RAW_BYTE.search(self.text):
                raise ToolError(
                    f"{escape} is not in this file yet, and could mean a byte or literal text. Write it with bash."
                )
            replacements[escape] = raw_byte if occurs_as_byte else escape
        return _BYTE_ESCAPE.sub(lambda match: replacements[match[0]], text)

    def check_encodable(self, new_text: str, old_text: str) -> None:
        """Raise ToolError if the encoding is unknown and `new_text` has a non-ASCII character that `old_text` lacks."""
        added_chars = set(new_text) - set(old_text)
        unencodable_chars = [char for char in added_chars if not char.isascii() and not _RAW_BYTE.match(char)]
        if self.has_legacy_encoding and unencodable_chars:
            raise ToolError(
                f"Cannot encode {min(unencodable_chars)!r}: the file is not UTF-8 and its encoding is unknown. "
                "Nothing was changed. Use only ASCII, or edit the file with bash and an explicit encoding."
            )

    def is_inside_multibyte_char(self, index: int) -> bool:
        """Return whether `text[index]` may be the second byte of a two-byte character.

        In GBK, Big5 and Shift JIS, that byte can be in the range of the ASCII letters.
        """
        if not self.has_legacy_encoding or not "@" <= self.text[index] <= "~":
            return False
        non_ascii_run = re.search(r"[^\x00-\x7f]*\Z", self.text[max(index - 500, 0) : index])
        return bool(non_ascii_run and len(non_ascii_run[0].encode(errors="surrogateescape")) % 2)


def escape_raw_bytes(text: str) -> str:
    """Replace each lone surrogate that represents an invalid UTF-8 byte with `\\xNN`."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")
