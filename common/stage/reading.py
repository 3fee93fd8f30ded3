"""A run's rows."""

from ..data.selection import Data, DataSettings, prepare_data
from ..storage.model_folder import ModelFolder
from .flags import Settings


def read_data(flags: Settings, model: ModelFolder) -> Data:
    vocabulary = model.config.get_text_config().vocab_size
    return prepare_data(flags.picked(DataSettings), model.tokenizer, vocabulary, model.stop_tokens)
