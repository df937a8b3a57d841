from tests.calls.conftest import harness, url

__all__ = ["harness", "url"]
