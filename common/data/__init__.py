"""From files, rows and chat templates to batches."""
