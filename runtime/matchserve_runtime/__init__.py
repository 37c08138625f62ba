"""From photos to matches, on a CPU or a GPU. It knows nothing of Triton."""
