"""A regular package, so that an installed `gguf` does not take its place."""
