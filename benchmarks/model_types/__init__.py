"""A tiny model of every type that transformers and llama.cpp's converter both know, through the proof."""
