"""`python -m mpjax` runs the demo."""

from mpjax._demo.cli import main

if __name__ == "__main__":
    main()
