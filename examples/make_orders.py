"""Write the tutorial's data: made-up messages to a bakery, each with the order in it as JSON.

python examples/make_orders.py
"""

import json
import random
from pathlib import Path

ITEMS = ["bagel", "croissant", "muffin", "pretzel", "scone", "baguette", "donut", "brownie", "waffle", "cupcake"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
COUNTS = {"two": 2, "three": 3, "four": 4, "five": 5, "ten": 10, "a dozen": 12, "20": 20, "35": 35}
MESSAGES = [
    "Could I get {count} {item}s for {day}?",
    "I need {count} {item}s on {day}, please.",
    "On {day} we would like {count} {item}s.",
    "Please set aside {count} {item}s. I will come by on {day}.",
    "Hello! For the party on {day}: {count} {item}s.",
]


def main() -> None:
    orders = [(text, item, count, day) for text in MESSAGES for item in ITEMS for count in COUNTS for day in DAYS]
    lines = []
    for text, item, count, day in random.Random(0).sample(orders, 280):
        order = {"item": item, "count": COUNTS[count], "day": day}
        row = {"prompt": text.format(count=count, item=item, day=day), "completion": json.dumps(order)}
        lines.append(json.dumps(row) + "\n")
    Path("out").mkdir(exist_ok=True)
    Path("out/train.jsonl").write_text("".join(lines[:220]))
    Path("out/test.jsonl").write_text("".join(lines[220:]))
    print("Wrote 220 rows to out/train.jsonl, and 60 others to out/test.jsonl.")


if __name__ == "__main__":
    main()
