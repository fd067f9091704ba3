"""Text to ids and ids to bytes, for byte-level BPE tokenizers."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from jaxtyping import Bool, Int

from flaxvlm.errors import ModelError, one_line

_TEXT = "\0"  # Stands for the user's text while the chat template is rendered.


class Tokenizer:
    """A checkpoint's tokenizer and chat template. Text that spells a special token is encoded as plain text.

    Attributes:
        stop_ids: The ids that end a response. The first is the one to train on.
        allowed: Which of the head's ids may be generated: no vision token, and none beyond the tokenizer.
    """

    def __init__(self, folder: Path, vocab_size: int, stop_ids: Iterable[int], vision_ids: Iterable[int]) -> None:
        from transformers import AutoTokenizer  # Takes seconds, so it waits until it is needed.

        try:
            self._tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True)
        except Exception as error:  # For a damaged file, the tokenizers library raises a plain Exception.
            raise ModelError(f"Cannot load the tokenizer in {folder}: {one_line(error)}") from error
        self._backend = self._tokenizer.backend_tokenizer
        self._backend.encode_special_tokens = True
        self._backend.no_truncation()
        self._backend.no_padding()
        self._added = self._backend.get_added_tokens_decoder()
        self._special = {token.content: index for index, token in self._added.items() if token.special}
        try:
            self._turns = {has_image: self._template(has_image) for has_image in (False, True)}
        except (ValueError, jinja2.TemplateError) as error:
            raise ModelError(f"Cannot use the chat template in {folder}: {one_line(error)}") from error
        self.stop_ids: tuple[int, ...] = tuple(dict.fromkeys([self._tokenizer.eos_token_id, *stop_ids]))
        self.allowed: Bool[np.ndarray, " vocab"] = np.arange(vocab_size) < len(self._tokenizer)
        self.allowed[list(vision_ids)] = False

    def ban(self, *tokens: str) -> None:
        """Takes added tokens out of `allowed`, if the tokenizer has them."""
        self.allowed[[index for index, added in self._added.items() if added.content in tokens]] = False

    def special_ids(self, *tokens: str) -> list[int]:
        return [self._special[token] for token in tokens]

    def encode(self, text: str) -> Int[np.ndarray, " length"]:
        return np.array(self._backend.encode(text, add_special_tokens=False).ids, np.int32)

    def encode_response(self, text: str) -> Int[np.ndarray, " length"]:
        """The ids of `text` as it stands, with no chat template, and the token that ends it."""
        return np.append(self.encode(text), np.int32(self.stop_ids[0]))

    def encode_turn(self, text: str, has_image: bool) -> Int[np.ndarray, " length"]:
        """A user's turn and the opening of the reply, with one placeholder token for the image."""
        parts = [
            [self._special[part]] if part in self._special else self.encode(part.replace(_TEXT, text))
            for part in self._turns[has_image]
        ]
        return np.concatenate(parts).astype(np.int32)

    def pieces(self, ids: Iterable[int]) -> list[bytes]:
        """Each token's bytes. Stop tokens have none."""
        table = self._pieces
        return [table[index] for index in ids]

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(self.pieces(ids)).decode(errors="replace")

    def _template(self, has_image: bool) -> list[str]:
        """A rendered turn, split into its special tokens and the texts between them."""
        content: Any = [{"type": "text", "text": _TEXT}]
        if has_image:
            content.insert(0, {"type": "image"})
        turn = self._tokenizer.apply_chat_template(
            [{"role": "user", "content": content}], tokenize=False, add_generation_prompt=True
        )
        if _TEXT not in str(turn):
            raise ValueError("it leaves out the user's text")
        any_special = "|".join(map(re.escape, self._special))
        return [part for part in re.split(f"({any_special})", str(turn)) if part]

    @functools.cached_property
    def _pieces(self) -> list[bytes]:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
        table = [b""] * len(self.allowed)
        for token, index in self._backend.get_vocab().items():
            if index in self.stop_ids:
                continue
            table[index] = token.encode() if index in self._added else bytes(byte_of[character] for character in token)
        return table
