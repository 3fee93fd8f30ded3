"""A run's rows. One that release 0.1 began goes on with the rows that it had, even where they were misread."""

from contextlib import suppress
from dataclasses import replace

from ..data.selection import Data, DataSettings, prepare_data
from ..storage.model_folder import ModelFolder
from ..system.errors import UserError
from ..system.ranks import warn
from .flags import Settings


def read_data(flags: Settings, model: ModelFolder) -> Data:
    def read(how: DataSettings) -> Data:
        return prepare_data(how, model.tokenizer, model.config.get_text_config().vocab_size, model.stop_tokens)

    data, anew = read(how := flags.picked(DataSettings)), None
    if flags.reads_as_released:
        with suppress(UserError):
            anew = read(replace(how, reads_as_released=False))
        if not anew or anew.fingerprint != data.fingerprint:
            problem = "an earlier release began this run, and misread some of its rows."
            warn(f"{problem} The run keeps them. --dry_run with another --output_dir shows how they are read now.")
    return data
