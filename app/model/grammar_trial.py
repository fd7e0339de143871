"""A program that compiles the grammar on its standard input within limits, and prints the memory that it took.

It imports nothing of lasttoken, so that it starts in a tenth of a second.
"""

import resource
import sys

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_COPIES = 4


def main(seconds: int, most_bytes: int) -> None:
    grammar, vocabulary, process = sys.stdin.buffer.read().decode(), LLTokenizer("byte"), psutil.Process()
    start = process.memory_info()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (start.data + most_bytes,) * 2)
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()
    once = process.memory_info().rss
    copies = [matcher.deep_copy() for _ in range(_COPIES if once - start.rss < most_bytes // (2 * _COPIES) else 0)]
    each = (process.memory_info().rss - once) // _COPIES if copies else once - start.rss
    print(max(0, once - start.rss), max(0, each))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
