"""The limits on the server's memory and on its waits."""

import dataclasses

MAX_LOGPROBS = 20  # As in OpenAI's API.
MAX_TOKENIZED = 2**20  # Tokens that /tokenize gives or /detokenize takes, if max_len is less.
BODY_SECONDS = 60  # How long a client may take to send a body.
STALL_SECONDS = 600  # How long a stream's reader may take nothing.
SEND_BUFFER = 2**17  # Bytes that the system holds for a connection. Linux doubles it.


@dataclasses.dataclass(frozen=True)
class Limits:
    """The limits that flags set."""

    max_body: int  # Bytes of a request.
    max_queue: int  # Requests under way.
    max_choices: int  # A request's n times its prompts.
    max_unsent: int  # Tokens that wait for a stream's reader.
