"""Find the inputs of a C, C++ or CUDA build: its flags, the files that it includes and links, and its commands."""
