"""Read conversations through each chat template in a folder, and compare what is learned with what is served.

    python benchmarks/chat_templates.py FOLDER [--show]

The folder holds *.jinja files, such as those of llama.cpp, vLLM and TRL. A template ends as the worst of its rows:

    exact      the row begins with the generation prompt for its last turn, all after that is learned through a special
               token, every answer is learned whole, and nothing else is
    reported   something of the row is missing, and a notice says so
    refused    one message
    misread    none of those. This makes the exit status 1
"""

import re
import sys
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

import tiny  # noqa: E402

from common.data.chat import ChatTemplate  # noqa: E402
from common.data.rows import parse_row  # noqa: E402
from common.data.served_turns import render_as_served  # noqa: E402
from common.system.errors import UserError  # noqa: E402

# Words that start with A must be learned, and words that start with Q must be there and not be learned.
PLACE = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "QTool", "parameters": PLACE}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": {"city": "ACity"}}}
ASK, ASK_AGAIN = ({"role": "user", "content": text} for text in ("QOne", "QTwo"))
ANSWER, LAST = ({"role": "assistant", "content": text} for text in ("AOne", "ALast"))
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "name": "weather", "tool_call_id": CALL["id"], "content": "QResult"}
ROWS = {
    "one turn": {"messages": [ASK, LAST]},
    "two turns": {"messages": [ASK, ANSWER, ASK_AGAIN, LAST]},
    "system": {"messages": [{"role": "system", "content": "QSystem"}, ASK, LAST]},
    "inline reasoning": {"messages": [ASK, LAST | {"content": "<think>\nAThought\n</think>\n\nALast"}]},
    "reasoning": {"messages": [ASK, LAST | {"reasoning_content": "AThought"}]},
    "call": {"messages": [ASK, CALLING], "tools": TOOLS},
    "call and answer": {"messages": [ASK, CALLING, RESULT, LAST], "tools": TOOLS},
}
ORDER = ["exact", "reported", "refused", "misread"]
SPECIAL = r"<[^<>\s\"'{}%]{2,40}>|\[/?[A-Z_]{3,}\]|\[e~\[|\]~!?b[\]\[]"


def outcome(tokenizer, row):
    conversation, _ = parse_row(row, (), len(tokenizer))
    try:
        template = ChatTemplate(tokenizer, "tools" in row)
        text, answers, notices = render_as_served(template, conversation, 10**6)
    except UserError as error:
        return "refused", str(error)
    learned = "".join(text[start:end] for start, end in answers)
    words = set(re.findall(r"\b[AQ][A-Z]\w+", repr(row).replace("\\n", " ")))
    shown = repr("".join(f"…{text[max(start - 40, 0) : start]}⟦{text[start:end]}⟧" for start, end in answers))
    messages, tools = template.spell_out_tools(conversation)
    modes = [{}, *({"enable_thinking": on, "thinking": on} for on in (False, True))]
    prompts = [template.render(messages[:-1], tools, add_generation_prompt=True, **mode) for mode in modes]
    is_wrong = not answers or text[: answers[-1][0]] not in prompts or re.search(r"\bQ[A-Z]", learned)
    if is_wrong or not learned.rstrip().endswith((*tokenizer.get_added_vocab(),)):
        return "misread", shown
    if all(word in (learned if word[0] == "A" else text) for word in words):
        return "exact", shown
    return "reported" if any("drops" in notice for notice in notices) else "misread", f"{notices} {shown}"


def main():
    counts = Counter()
    for path in sorted(Path(sys.argv[1]).glob("*.jinja")):
        source = path.read_text(encoding="utf-8")
        tokenizer = tiny.make_tokenizer(source)
        tokenizer.add_tokens(sorted(set(re.findall(SPECIAL, source))), special_tokens=True)
        found = {name: outcome(tokenizer, row) for name, row in ROWS.items()}
        worst = max(found, key=lambda name: ORDER.index(found[name][0]))
        counts[found[worst][0]] += 1
        print(f"{path.stem:60} {found[worst][0]:9} {worst}: {found[worst][1]:.200}")
        for name, (kind, detail) in found.items() if "--show" in sys.argv else ():
            print(f"    {name:17} {kind:9} {detail}")
    print(", ".join(f"{counts[kind]} {kind}" for kind in ORDER))
    sys.exit(bool(counts["misread"]))


if __name__ == "__main__":
    main()
