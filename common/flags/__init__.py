"""From the command line, --config, keywords and recipes to the frozen settings of a run."""
