"""The vocabulary files of transformers' slow tokenizers, which some trainers save alone."""

from jaxpaged.io.hf.files import Files, damaged

_PIECES, _TEXT = 1, 1  # Field numbers, in a SentencePiece model and in each of its pieces.


def slow_vocabulary(files: Files) -> tuple[str, dict[str, int]] | None:
    """Returns the name of the vocabulary file and each token's id, or None with no file."""
    if ids := files.json("vocab.json"):
        if not all(isinstance(x, int) for x in ids.values()):
            raise damaged(f"{files.name}/vocab.json", "it must map tokens to ids")
        return "vocab.json", ids
    if not (path := files.find("tokenizer.model")):
        return None
    from google.protobuf import empty_pb2, message, unknown_fields  # It is slow to import.

    def fields(data: bytes, number: int) -> list[bytes]:
        found = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(data))
        return [field.data for field in found if field.field_number == number]

    try:
        pieces = [fields(x, _TEXT)[0].decode() for x in fields(path.read_bytes(), _PIECES)]
    except (message.DecodeError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise damaged(path, f"it is no SentencePiece model: {error}") from error
    return "tokenizer.model", {piece: index for index, piece in enumerate(pieces)}
