"""Guards the job's checkpoints in a new process, from its import of this package to its call.

The code ahead of a decorated function runs again there, and may begin by clearing the job's folder.
"""

import contextlib
import logging
import os
from pathlib import Path

from inprocess._launch.variables import STATUS_FILE
from inprocess._os import audit
from inprocess._saves import records
from inprocess.exception import JobStopped

_guarding = contextlib.ExitStack()


def guard() -> None:
    if not (status_file := os.environ.get(STATUS_FILE)):
        return
    known = {file.key: file for file in records.read_all(Path(status_file).parent) if file.steps}

    def heard(access: audit.Access) -> None:
        for path in records.endangered(access):
            if records.identify(path, known):
                text = (
                    f"this process was started in place of another, and ahead of its wrapped call "
                    f"would destroy the job's checkpoint {path!r}. That file is unharmed. Do such "
                    "set-up inside the function, while call.iteration is 0"
                )
                logging.getLogger("inprocess").error("inprocess: %s.", text)
                raise JobStopped(text)

    if known:
        _guarding.enter_context(audit.listening(heard))


def end() -> None:
    _guarding.close()
