"""The names that stand for a llama.cpp wherever a folder can."""

import re

PIN = "pin"
# llama.cpp's own release of the commit that the pinned llama-cpp-python holds.
PINNED_TAG = "b12651"
# llama.cpp tags each build, and some builds as versions too.
TAG = re.compile(r"b\d+|v\d+\.\d+\.\d+")
