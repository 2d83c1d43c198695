"""Turning a text column into token ids, with the vocabulary of a pretrained transformer or one made of the data."""

import json
from collections import Counter
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from vega.errors import InputError

MINILM, MINILM_REVISION = "sentence-transformers/all-MiniLM-L6-v2", "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
MOST_TOKENS = 128  # of one cell; the rest is cut off
_SPECIAL = ("[PAD]", "[UNK]", "[CLS]", "[SEP]")  # the first has the id 0 in every vocabulary
_MOST_WORDS, _MOST_SAMPLED = 30_000, 20_000
_COVERED = 0.99  # of the training cells are not cut off


@cache
def minilm_file(name: str) -> Path:
    """Return one of the files of the pretrained transformer. Raises InputError if it is neither cached nor at hand."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(MINILM, name, revision=MINILM_REVISION), str):
        return Path(cached)
    try:
        return Path(hf_hub_download(MINILM, name, revision=MINILM_REVISION))
    except Exception as error:  # its errors have no common base
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"{MINILM} is not cached, and cannot be had from Hugging Face: {cause}") from error


def pretrained_vocabulary() -> str:
    """Return the tokens of the pretrained transformer in the order of their ids, parted by spaces."""
    return " ".join(minilm_file("vocab.txt").read_text(encoding="utf-8").rstrip("\n").split("\n"))


def learned_vocabulary(columns: Sequence[pl.Series]) -> str:
    """Return the words that recur in some texts, and their letters, of which any other word is then spelled."""
    texts = pl.concat([column.drop_nulls().head(_MOST_SAMPLED) for column in columns])
    plain = texts.str.to_lowercase().str.normalize("NFD").str.replace_all(r"\p{Mn}", "")  # as the tokenizer has them
    words = Counter(plain.str.extract_all(r"\p{Han}|[[\p{L}\p{N}\p{Mc}]--\p{Han}]+|\S").explode().drop_nulls())
    letters = [letter for letter, _ in Counter("".join(words)).most_common(_MOST_WORDS // 4)]
    common = [word for word, count in words.most_common(_MOST_WORDS) if count > 1]
    return " ".join(dict.fromkeys([*_SPECIAL, *letters, *(f"##{letter}" for letter in letters), *common]))


def usual_length(cells: pl.Series, vocabulary: str) -> int:
    """Return how many tokens to keep of a column's cells, so that hardly any is cut off."""
    lengths = np.count_nonzero(token_ids(cells.head(_MOST_SAMPLED), vocabulary, MOST_TOKENS), axis=1)
    return int(min(np.quantile(lengths, _COVERED) + 4, MOST_TOKENS))


def token_ids(cells: pl.Series, vocabulary: str, length: int) -> NDArray[np.int64]:
    """Return a row of ids for each cell, which is padded with zeros or cut off, as the shipped file does it."""
    ids, tokenizer = np.zeros((len(cells), length), np.int64), _tokenizer(vocabulary)
    for start in range(0, len(cells), 1024):
        encoded = tokenizer.encode_batch(cells.slice(start, 1024).fill_null("").to_list())
        own = np.array([each.ids[:length] for each in encoded])
        ids[start : start + len(own), : own.shape[1]] = own
    return ids


def tokenizer_json(vocabulary: str) -> str:
    """Return the content of `tokenizer.json`, for Hugging Face's library `tokenizers`: uncased WordPiece, padded."""
    ids = {token: number for number, token in enumerate(vocabulary.split(" "))}
    padding = {"strategy": "BatchLongest", "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"}
    words = {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    content: dict[str, Any] = {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": MOST_TOKENS, "strategy": "LongestFirst", "stride": 0},
        "padding": padding | {"pad_to_multiple_of": None},
        "added_tokens": [],
        "normalizer": {"type": "BertNormalizer", "strip_accents": None}
        | dict.fromkeys(("clean_text", "handle_chinese_chars", "lowercase"), True),
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", ids["[SEP]"]], "cls": ["[CLS]", ids["[CLS]"]]},
        "decoder": None,
        "model": words | {"max_input_chars_per_word": 100, "vocab": ids},
    }
    return json.dumps(content, ensure_ascii=False, separators=(",", ":"))


def vocabulary_in(path: Path) -> str:
    """Return the vocabulary of a file that `tokenizer_json` gave."""
    try:
        ids = json.loads(path.read_bytes())["model"]["vocab"]
        return " ".join(sorted(ids, key=ids.__getitem__))
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(f"the model reads text, and needs the {path} that was exported with it") from error


@lru_cache(maxsize=2)
def _tokenizer(vocabulary: str) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_str(tokenizer_json(vocabulary)).compile()
