"""Write a tokenizer into a GGUF file: its merges, or else SentencePiece's scores."""

import re
from typing import Any

from gguf import GGUFWriter, TokenType

from .gguf_reading import Reading
from .gguf_splitting import describe, merges_of


def add_tokenizer(writer: GGUFWriter, tokenizer: Any, rows: int, stop_tokens: list[int], reading: Reading) -> None:
    """Write the tokenizer's keys. llama.cpp wants exactly one token for each of the embedding's rows."""
    description, rule, template = describe(tokenizer), reading.rule, reading.template
    by_id = {index: token for token, index in tokenizer.get_vocab().items()}
    added = {token["id"]: token for token in description["added_tokens"]}
    merges = merges_of(description)

    def kind(index: int) -> TokenType:
        if index not in by_id:
            return TokenType.UNUSED
        if rule is None and re.fullmatch(r"<0x[0-9A-F]{2}>", by_id[index]):
            return TokenType.BYTE
        if index in added and added[index]["special"]:
            return TokenType.UNKNOWN if rule is None and index == tokenizer.unk_token_id else TokenType.CONTROL
        # llama.cpp prints a user-defined token as it is, which would show Gemma's runs of spaces as underscores.
        return TokenType.USER_DEFINED if index in added and by_id[index].strip("▁") else TokenType.NORMAL

    tokens = [by_id.get(index, f"[PAD{index}]") for index in range(rows)]
    writer.add_tokenizer_model("gpt2" if rule else "llama")
    writer.add_token_list(tokens)
    writer.add_token_types([int(kind(index)) for index in range(rows)])
    if rule:
        writer.add_tokenizer_pre(rule)
        writer.add_token_merges([" ".join(pair) for pair in merges])
    else:
        # SentencePiece joins the neighbours whose union scores highest, so an earlier merge gets a higher score.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(reading.adds_space)

    for role in ("bos", "unk", "pad"):
        if (index := getattr(tokenizer, f"{role}_token_id")) is not None and index < rows:
            getattr(writer, f"add_{role}_token_id")(index)
    for role, index in zip(("eos", "eot", "eom"), stop_tokens, strict=False):
        getattr(writer, f"add_{role}_token_id")(index)
    writer.add_add_bos_token(reading.adds_bos)
    writer.add_add_eos_token(False)  # no prompt was trained with one, whatever the tokenizer adds
    if isinstance(template, dict):
        template = [{"name": name, "template": text} for name, text in template.items()]
    if template:
        writer.add_chat_template(template)
