"""Generation with vLLM, either colocated in this process or on separate servers."""
