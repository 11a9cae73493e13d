"""Requests, the scheduler, the prefix cache and the runner. It knows no text and no threads.

This file is the engine's one door. Code outside imports only these names, and acts only through
``Engine`` and its ``contexts``. The others are its config, and the records that pass in and out.
"""

from jaxpaged.engine.config import (
    MOST_GUESSES,
    Draft,
    EngineConfig,
    checkpoint_options,
    settings_help,
    weight_form_of,
)
from jaxpaged.engine.contexts import ExportedContext, ExportedSnapshot
from jaxpaged.engine.engine import Engine, Role
from jaxpaged.engine.history import IN_PAST, Edit, History, Scoring, Unsaved, all_reads
from jaxpaged.engine.memory_model import MemoryModel
from jaxpaged.engine.request import Outcome, Request, Update
from jaxpaged.engine.scorer import SharedScore
from jaxpaged.engine.sequence import NextTurn, Sequence
from jaxpaged.engine.sizing import Sizes
from jaxpaged.engine.snapshots import MOST_SNAPSHOTS
from jaxpaged.engine.speculation.drafter import Answer, Drafter, DraftRequest
