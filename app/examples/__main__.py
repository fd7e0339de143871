"""python -m lasttoken.examples > quiz.csv"""

import sys
from importlib.resources import files

sys.stdout.buffer.write((files(__package__) / "quiz.csv").read_bytes())
