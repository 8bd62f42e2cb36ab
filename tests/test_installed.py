import json
from pathlib import Path

import numpy as np
import pytest

from lit_stallwatch._installed import is_installed

STANDARD_LIBRARY = str(Path(json.__file__).parent.parent)


@pytest.mark.parametrize(
    "path",
    [np.__file__, json.__file__, STANDARD_LIBRARY, "/usr/lib/dist-packages", r"C:\env\Lib\site-packages\timm\a.py"],
    ids=range(5),
)
def test_packages_and_the_standard_library_are_installed(path):
    assert is_installed(path)


@pytest.mark.parametrize(
    "path", [__file__, "train.py", "/home/my-site-packages/a.py", f"{STANDARD_LIBRARY}-project/a.py"], ids=range(4)
)
def test_a_folder_with_a_like_name_is_the_users_own(path):
    assert not is_installed(path)
