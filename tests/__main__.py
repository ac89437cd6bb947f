"""`python -m tests RUNTIME [pytest arguments]`: patches before pytest imports anything, then runs it."""

import sys

from tools.runtimes import patch

patch(sys.argv[1] if sys.argv[1:] else "")

import pytest

sys.exit(pytest.main(sys.argv[2:]))
