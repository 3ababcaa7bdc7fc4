"""`python -m mpjax` runs the demo, and `python -m mpjax check` checks this machine's card."""

import sys

from mpjax._check.cli import main as check
from mpjax._demo.cli import main as demo

if __name__ == "__main__":
    words = [word for word in sys.argv[1:] if word.lower() != "check"]
    if len(words) < len(sys.argv[1:]):
        sys.exit(check(words))
    demo()
