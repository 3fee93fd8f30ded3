"""Ask a GGUF export the same 20 chats in llama.cpp and in Ollama, and compare the prompts and the greedy answers.

    python benchmarks/ollama_answers.py out/stage out/export

Half of the chats have a system prompt. Both engines get only the messages, so each uses the export's own template,
stop tokens and sampling. The exit status is 1 if a prompt differs from transformers', or an answer between the two.
"""

import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

import engines  # noqa: E402
from transformers import AutoTokenizer  # noqa: E402

QUESTIONS = ["What is the capital of France?", "Who are you?", "What is 12 times 3?", "Say hello in Spanish."]
QUESTIONS += ["Name a red fruit.", "Is the sun a star?", "Give one synonym of 'quick'.", "Which day follows Monday?"]
CHATS = [[{"role": "user", "content": question}] for question in QUESTIONS]
CHATS += [[*CHATS[0], {"role": "assistant", "content": "Paris."}, {"role": "user", "content": "And of Italy?"}]]
CHATS += [[*CHATS[2], {"role": "assistant", "content": "36"}, {"role": "user", "content": "Add 4 to that."}]]
CHATS += [[{"role": "system", "content": "Answer in one short sentence."}, *chat] for chat in CHATS]
NEW_TOKENS = 32


def main(stage, folder):
    tokenizer, same_prompts, same_answers = AutoTokenizer.from_pretrained(stage), 0, 0
    with tempfile.TemporaryDirectory() as home, engines.ollama_server(Path(home)) as ollama:
        name = ollama.create(folder)
        with engines.llama_server(folder) as post:
            for chat in CHATS:
                expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
                texts = post("/apply-template", messages=chat)["prompt"], ollama.prompt(name, chat)
                prompts = [post("/tokenize", content=text, add_special=True)["tokens"] for text in texts]
                reply = ollama.chat(name, chat, {"num_predict": NEW_TOKENS})
                same_prompts += prompts == [expected] * 2 and reply["prompt_eval_count"] == len(expected)
                [theirs] = post("/v1/chat/completions", messages=chat, max_tokens=NEW_TOKENS)["choices"]
                answers = theirs["message"]["content"], reply["message"]["content"]
                same_answers += answers[0] == answers[1]
                print(*map(repr, dict.fromkeys(answers)), sep="\n  but in Ollama ", flush=True)
    print(f"Of {len(CHATS)} chats, {same_prompts} have transformers' tokens, and {same_answers} the same answer.")
    sys.exit(min(same_prompts, same_answers) < len(CHATS))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
