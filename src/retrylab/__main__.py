"""`python -m retrylab`, for when the `retrylab` command is not on PATH."""

from retrylab.cli import main

if __name__ == "__main__":
    main()
