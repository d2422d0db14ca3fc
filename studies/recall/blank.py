"""Save an untrained lab-sized model whose vocabulary is learnt from the `support` task's training split."""

import sys
from pathlib import Path

from covey.data.prompts import text_of
from covey.lab_models.blank import save_blank_model
from covey.recall.support import Support

if __name__ == "__main__":
    texts = [text for row in Support().rows("train") for text in (text_of(row["prompt"]), row["answer"])]
    save_blank_model(Path(sys.argv[1]), texts, width=64, layers=3, seed=0)
