import pytest

pytestmark = [pytest.mark.slow, pytest.mark.starts_early(wave=1), pytest.mark.every_database]
