import os
import sys

import pytest

from tests.windows.desktop import Desktop


@pytest.fixture
def desktop(tmp_path):
    if sys.platform != "win32" or "RIG_DLLS" not in os.environ:
        pytest.skip("needs Windows Python and the stand-in libraries: see .ci/wine")
    desktop = Desktop(tmp_path)
    with desktop.cleanup:
        yield desktop
