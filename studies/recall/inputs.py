"""Write what the lab runs start from: an untrained model, and `support` as a policy and unlabelled conversations."""

import json
import sys
from pathlib import Path

from covey.data.prompts import text_of
from covey.lab_models.blank import save_blank_model
from covey.recall.support import RULES, Support, decisions

CONVERSATIONS = 3000

if __name__ == "__main__":
    out = Path(sys.argv[1])
    texts = [text for row in Support().rows("train") for text in (text_of(row["prompt"]), row["answer"])]
    save_blank_model(out / "blank", texts, width=64, layers=3, seed=0)
    (out / "policy.md").write_text("".join(f"- [{id}] {text}\n" for id, text in RULES.items()))
    chats = ({"messages": [*row["prompt"], row["action"]]} for row in decisions("train", CONVERSATIONS))
    (out / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
