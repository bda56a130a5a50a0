"""Builds a tiktoken counter from a model's tokenizer.json. Loading is slow, so callers run it in a thread."""

import functools
import hashlib
import re
from collections.abc import Callable
from pathlib import Path

from pydantic_core import from_json
lazy import httpx2
lazy import tiktoken

from dsh_cli.config.environment import LayeredEnvironment
from dsh_cli.config.proxies import resolve_proxy_url
from dsh_cli.util.files import write_atomically
from dsh_cli.util.paths import get_user_cache_directory

MAX_TOKENIZER_BYTES = 64_000_000
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_CHUNK_CHARS = 50_000  # Text is encoded in chunks, because tiktoken panics on a million consecutive spaces.

# tiktoken takes a single pre-tokenization pattern. These alternatives split text exactly as DeepSeek's three patterns
# do, and approximate the patterns of other byte-level models.
_CJK = "一-龥\u3040-\u309f\u30a0-\u30ff"
_LETTER = rf"[[\p{{L}}\p{{M}}]--[{_CJK}]]"
_SYMBOL = rf"[[\p{{P}}\p{{S}}]--[{_CJK}]]"
_SPLIT_PATTERNS = (
    r"\p{N}{1,3}",
    f"[{_CJK}]+",
    r"[[:punct:]][A-Za-z]+",
    rf"[^\r\n\p{{L}}\p{{P}}\p{{S}}\p{{N}}{_CJK}]?{_LETTER}+",
    rf" ?{_SYMBOL}+[\r\n]*",
    r"\s*[\r\n]+",
    rf"\s+(?=[\p{{N}}{_CJK}])",
    r"\s+(?!\S)",
    r"\s+",
    rf"(?:[^\s\p{{L}}\p{{M}}\p{{P}}\p{{S}}\p{{N}}{_CJK}](?!{_LETTER}))+",
)


def is_hub_id(source: str) -> bool:
    """Return whether `source` is a Hugging Face model id, such as "owner/name", rather than a path."""
    return bool(_HUB_ID.fullmatch(source)) and not source.endswith(".json")


def load_token_counter(source: str, environment: LayeredEnvironment) -> Callable[[str], int]:
    """Return a function that counts the tokens in a text. `source` is a Hugging Face model id or an absolute path."""
    path = _get_cached_tokenizer(source, environment) if is_hub_id(source) else Path(source)
    ranks = _parse_token_ranks(path.read_text(encoding="utf-8-sig"))
    encoding = tiktoken.Encoding(source, pat_str="|".join(_SPLIT_PATTERNS), mergeable_ranks=ranks, special_tokens={})

    @functools.lru_cache(maxsize=8192)
    def count_tokens(text: str) -> int:
        chunk_starts = range(0, len(text), _CHUNK_CHARS)
        return sum(len(encoding.encode_ordinary(text[start : start + _CHUNK_CHARS])) for start in chunk_starts)

    return count_tokens


def _parse_token_ranks(tokenizer_json: str) -> dict[bytes, int]:
    """Return the rank of each token. A byte-level vocabulary represents each byte as a printable character."""
    printable_bytes = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    unprintable_bytes = [byte for byte in range(256) if byte not in printable_bytes]
    code_point_to_byte = dict(enumerate(unprintable_bytes, 256))
    try:
        document = from_json(tokenizer_json)
        added_tokens = {token["content"] for token in document.get("added_tokens", ())}
        ranks = {
            token.translate(code_point_to_byte).encode("latin-1"): rank
            for token, rank in document["model"]["vocab"].items()
            if token not in added_tokens
        }
    except AttributeError, LookupError, TypeError, ValueError:
        raise ValueError("the file is not the tokenizer.json of a byte-level BPE model") from None
    # Some vocabularies lack a few single bytes, on which tiktoken would panic.
    missing_tokens = [bytes([byte]) for byte in range(256) if bytes([byte]) not in ranks]
    return ranks | {token: rank for rank, token in enumerate(missing_tokens, max(ranks.values(), default=0) + 1)}


def _get_cached_tokenizer(hub_id: str, environment: LayeredEnvironment) -> Path:
    """Return the path of the tokenizer.json of `hub_id` in the cache, downloading the file if it is missing."""
    hub_url = (environment.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    url = f"{hub_url}/{hub_id}/resolve/main/tokenizer.json"
    path = get_user_cache_directory() / "tokenizers" / f"{hashlib.sha256(url.encode()).hexdigest()[:16]}.json"
    if not path.exists():
        data = _download_tokenizer(url, environment)
        from_json(data)  # Raises for a response that must not be cached, such as a login page.
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, data)
    return path


def _download_tokenizer(url: str, environment: LayeredEnvironment) -> bytes:
    data = bytearray()
    transport = httpx2.HTTPTransport(proxy=resolve_proxy_url(url, environment))
    with (
        httpx2.Client(transport=transport, follow_redirects=True, timeout=60) as client,
        client.stream("GET", url) as response,
    ):
        if not response.is_success:
            raise ValueError(f"the download returned HTTP {response.status_code}")
        for chunk in response.iter_bytes():
            data += chunk
            if len(data) > MAX_TOKENIZER_BYTES:
                raise ValueError(f"the file exceeds the limit of {MAX_TOKENIZER_BYTES:,} bytes")
    return bytes(data)
