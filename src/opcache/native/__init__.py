"""What any C, C++ or CUDA build is made from: its flags, the files that it includes and links, and its commands."""
