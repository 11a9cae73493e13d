"""What bounds the server's memory and its waits."""

import dataclasses

MAX_LOGPROBS = 20  # As in OpenAI's API.
MAX_TOKENIZED = 2**20  # Tokens that /tokenize gives or /detokenize takes, if max_len is less.
BODY_SECONDS = 60
STALL_SECONDS = 600  # For which a stream's reader may take nothing.
SEND_BUFFER = 2**17  # Bytes that the system holds for a connection. Linux doubles it.


@dataclasses.dataclass(frozen=True)
class Limits:
    max_body: int  # Bytes.
    max_queue: int  # Requests under way.
    max_choices: int  # Of one request: n times its prompts.
    max_unsent: int  # Tokens that wait for a stream's reader.
