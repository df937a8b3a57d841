import pytest

from tests.calls.conftest import harness, url

pytestmark = pytest.mark.starts_early(wave=2)

__all__ = ["harness", "url"]
