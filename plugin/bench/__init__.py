"""`volley bench`: whether speculation helps a model, on some prompts, on this machine."""
