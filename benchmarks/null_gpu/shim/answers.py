"""THE ONLY PLACE THAT KNOWS THE PRODUCT: what a healthy model would give, where code branches on a device's value.

A rule is a pattern for "function: source line" of the read, and its answer or a function of the reader's variables. The
first match wins. Files and modules do not matter, so moving code breaks nothing; renaming may, and a report's
"sync_sites" shows the answer that each line got. Without a rule a float is 1, an integer 0, and a truth False.
"""


def _even_split(tokens, experts):
    return [tokens * expert // experts for expert in range(1, experts)]


RULES = [
    # Any code: numbers are finite, and errors are within their tolerances (so ">" is False).
    (r"isfinite\(", True),
    (r"norm\(\) <=? ", True),
    # transformers: a row is one document without padding, so attention needs no mask.
    (r"^(find_packed_sequence_indices|_ignore_causal_mask_sdpa):", True),
    # Calibration.
    (r"count\.any\(\)", True),  # every layer saw tokens
    (r"allclose\(found, expected", True),  # the solver's kernel gives the plain loop's result
    (r"ratios\.std\(\)", 0.0),  # a layer adds its output to the stream
    (r"^_share_of_signal:", 0.5),  # every layer's rows are coupled, and solved in turns. 0.0 is none's
    (r"^_split_by_expert:", lambda v: _even_split(len(v["x"]), len(v["expert_ends"]))),
    # Sampling: an ordinary token, so that every answer is as long as it may be.
    (r"^sample_tokens:.*tolist", lambda v: [65] * len(v["unfinished"])),
]
