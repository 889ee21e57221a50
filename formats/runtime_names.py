"""The names that stand for a llama.cpp wherever a folder can."""

import re

PIN = "pin"
# llama.cpp tags each build, and some builds as versions too.
TAG = re.compile(r"b\d+|v\d+\.\d+\.\d+")
