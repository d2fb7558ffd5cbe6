"""The layer that vllm-kiln installs in every image. Importing it loads neither vLLM nor torch."""
