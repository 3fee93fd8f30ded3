"""Turns the user's data into batches.

A *row* is one entry of a data file. Once it is tokenized, it is a *document*. The documents that are packed together
for the model are a *sequence*. The data passes through sources.py, files.py, rows.py, tokenizing.py, selection.py and
batches.py, in that order.
"""
