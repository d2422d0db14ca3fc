"""How long a million-row Parquet file takes to be ready for training, and in how much memory.

    python benchmarks/data_loading.py [--rows N]

Each case runs in a fresh process, and its time includes the imports. "Ready" means that every row is checked, a test
set is held out, overlong prompts are looked for, and the first batch is drawn. The files have one row group and rows
of about GSM8K's size.
"""

import argparse
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CASES = {
    "text prompts": ("text", {}),
    "text prompts, task gsm8k, system prompt": ("text", {"name": "gsm8k", "system_prompt": "Think, then answer."}),
    "verl schema": ("verl", {}),
}


def write(folder: Path, rows: int) -> None:
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    draw = random.Random(0)
    words = ["".join(draw.choices("etaoinshrdlucmfw", k=draw.randint(2, 7))) for _ in range(5000)]
    sentences = pa.array(" ".join(draw.choices(words, k=14)) + "." for _ in range(50_000))

    def texts(count: int) -> pa.Array:
        parts = [sentences.take(draw.choices(range(len(sentences)), k=rows)) for _ in range(count)]
        return pc.binary_join_element_wise(*parts, " ")

    def constant(text: str) -> pa.Array:
        return pa.repeat(text, rows)

    index = pa.array(range(rows))
    question, answer = texts(3), index.cast(pa.string())
    pq.write_table(pa.table({"question": question, "answer": answer}), folder / "text.parquet", row_group_size=rows)
    messages = pa.StructArray.from_arrays([constant("user"), question], ["role", "content"])
    verl = {
        "data_source": constant("openai/gsm8k"),
        "prompt": pa.ListArray.from_arrays(pa.array(range(rows + 1), pa.int32()), messages),
        "ability": constant("math"),
        "reward_model": pa.StructArray.from_arrays([constant("rule"), answer], ["style", "ground_truth"]),
        "extra_info": pa.StructArray.from_arrays([index, question, texts(4)], ["index", "question", "answer"]),
    }
    pq.write_table(pa.table(verl), folder / "verl.parquet", row_group_size=rows)


def measure(folder: Path, case: str) -> None:
    start = time.perf_counter()
    from covey.tasks.config import TaskConfig
    from covey.tasks.loading import load_data

    schema, settings = CASES[case]
    path = folder / f"{schema}.parquet"
    data = load_data(TaskConfig.read({"train": str(path), **settings}), seed=0, rewards=None)
    list(data.longer_than(1024))
    data.take(0, 64)
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"| {case} | {data.train_size:,} | {path.stat().st_size / 1e6:.0f} | {seconds:.1f} | {peak / 1e6:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        folder, job = arguments.child
        return write(Path(folder), arguments.rows) if job == "write" else measure(Path(folder), job)
    print("| case | training rows | file, MB | ready, s | peak memory, MB |\n|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        # Writing has a process of its own too, since a child's peak memory starts from its parent's.
        for job in ("write", *CASES):
            subprocess.run([sys.executable, __file__, f"--rows={arguments.rows}", "--child", folder, job], check=True)
    return None


if __name__ == "__main__":
    main()
