"""Loads a model's tokenizer and chat template, and checks ids against the model."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from megatron_ext.errors import InputError
from megatron_ext.files import read_json
from megatron_ext.text import quote

Tokenizer = Any  # a Transformers tokenizer backed by the `tokenizers` library

_TEMPLATES = Path(__file__).with_name("templates")
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "spiece.model")


def _is_jinja(text: str) -> bool:
    return "{%" in text or "{{" in text


def _template_in(path: Path) -> str | None:
    if path.is_dir():
        files = [
            path / name for name in ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")
        ]
        return next(filter(None, (_template_in(file) for file in files if file.is_file())), None)
    try:
        text = read_json(path).get("chat_template") if path.suffix == ".json" else path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"{path} cannot be read as a chat template ({error})") from None
    return text if isinstance(text, str) and _is_jinja(text) else None


def template_text(choice: str) -> str:
    """The Jinja text that `--chat-template` names."""
    built_in = {path.stem: path for path in sorted(_TEMPLATES.glob("*.jinja"))}
    path = built_in.get(choice.lower()) or Path(choice).expanduser()
    if not os.path.exists(path):
        if _is_jinja(choice):
            return choice
        raise InputError(f"--chat-template {quote(choice)} is not a file or one of {', '.join(built_in)}")
    if (text := _template_in(path)) is None:
        raise InputError(
            f"--chat-template {choice} holds no Jinja template; see docs/data.md for the choices"
        )
    return text


def load_tokenizer(folder: Path, chat_template: str | None = None) -> Tokenizer:
    """Runs no code from `folder`. `chat_template` is a built-in name, a file, a folder or Jinja text."""
    template = template_text(chat_template) if chat_template else None
    if not any((folder / name).is_file() for name in _VOCABULARY_FILES):
        raise InputError(
            f"{folder} has no tokenizer ({', '.join(_VOCABULARY_FILES)}); copy the model's there"
        )

    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # the Rust tokenizer raises bare Exceptions
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(f"the tokenizer in {folder} cannot be loaded ({cause}); restore its files") from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(f"{type(tokenizer).__name__} in {folder} is not supported; add a tokenizer.json")
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    if template:
        tokenizer.chat_template = template
    elif not tokenizer.chat_template and (folder / "chat_template.json").is_file():  # a processor's
        tokenizer.chat_template = _template_in(folder / "chat_template.json")
    return tokenizer


def vocabulary_fingerprint(tokenizer: Tokenizer) -> str:
    """Equal for two tokenizers exactly when every id means the same token."""
    vocabulary = tokenizer.backend_tokenizer.get_vocab(with_added_tokens=True)
    tokens = sorted(vocabulary, key=vocabulary.__getitem__)
    return hashlib.sha256(json.dumps([tokens, sorted(vocabulary.values())]).encode()).hexdigest()[:32]


def special_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
    return {number: token.content for number, token in added.items() if token.special}


def separator_id(token: str, tokenizer: Tokenizer | None) -> int:
    if token.isascii() and token.isdigit() and len(token) < 10:
        return int(token)
    if tokenizer is None:
        raise InputError(f"--sep-token {token!r} needs --tokenizer; or give the token's id")
    number = tokenizer.backend_tokenizer.token_to_id(token)
    if number is None:
        spare = ", ".join(list(special_tokens(tokenizer).values())[-3:])
        raise InputError(
            f"--sep-token {token!r} is not one token here; give an id, or a token such as {spare}"
        )
    return number


def end_of_text_id(tokenizer: Tokenizer) -> int:
    if tokenizer.eos_token_id is None:
        raise InputError("the tokenizer has no end-of-text token; set eos_token in its tokenizer_config.json")
    return tokenizer.eos_token_id


def check_embedded(token_id: int, embedding_rows: int | None, tokenizer: Tokenizer, user: object) -> None:
    if embedding_rows is not None and token_id >= embedding_rows:
        token = tokenizer.backend_tokenizer.id_to_token(token_id) if token_id < 2**31 else None
        spelling = f" ({token!r})" if token else ""
        raise InputError(
            f"{user} uses token id {token_id}{spelling}, but the model's embedding has "
            f"only {embedding_rows} rows (the tokenizer has {len(tokenizer)} tokens); "
            "use the model's own tokenizer and a template that fits it "
            "(--chat-template plain fits any), or resize the embedding"
        )
