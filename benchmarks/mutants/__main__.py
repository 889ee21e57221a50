"""`python -m mutants`."""

from .sweep import main

if __name__ == "__main__":
    main()
