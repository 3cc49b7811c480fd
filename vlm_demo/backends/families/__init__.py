"""What differs between Qwen-VL, LLaVA and SmolVLM."""
