"""The CUDA backend: vLLM's own, with Volley's worker where the volley method is used."""
