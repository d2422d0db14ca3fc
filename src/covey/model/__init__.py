"""A transformers model as a trainable policy: loading, LoRA adapters, forward passes and memory estimates."""
