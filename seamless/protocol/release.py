"""The release's version number."""

import sys

VERSION = "0.1.0"
INSTALLED = f"{VERSION} in {sys.prefix}"
