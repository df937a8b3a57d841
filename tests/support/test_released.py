import pytest

from tests.support import released


def test_a_clone_without_the_released_commit_is_told_how_to_get_it(tmp_path):
    with pytest.raises(released.MissingHistory, match="git fetch --unshallow"):
        released.unpack(tmp_path, commit="1" * 40)
