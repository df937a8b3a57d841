import pytest

from tests.contrib.depot import depot  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.starts_early(wave=2)]
