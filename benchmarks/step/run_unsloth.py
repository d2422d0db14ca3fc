"""Takes a GRPO step in Unsloth's CPU back end per turn. Unsloth loads the model, and patches TRL's trainer."""

import unsloth  # before TRL and transformers, which it patches

# isort: split
import run_trl


def model_for(job: dict) -> dict:
    rank = job["lora_rank"]
    model, tokenizer = unsloth.FastLanguageModel.from_pretrained(
        job["model"],
        max_seq_length=4096,
        dtype=job["precision"],
        load_in_4bit=False,
        full_finetuning=not rank,
        use_gradient_checkpointing=False,
    )
    if rank:
        model = unsloth.FastLanguageModel.get_peft_model(
            model, r=rank, lora_alpha=2 * rank, use_gradient_checkpointing=False
        )
    return {"model": model, "processing_class": tokenizer}


if __name__ == "__main__":
    run_trl.main(unsloth.__version__, model_for)
