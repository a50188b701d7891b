"""`python -m seamless`."""

from seamless.cli.main import main

main()
