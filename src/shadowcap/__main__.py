"""The entry point of `python -m shadowcap`."""

from shadowcap._cli import main

main()
