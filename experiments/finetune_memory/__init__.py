"""Supervised fine-tuning with LoRA and a memory."""
