"""Putting another party's action at an exact point in the code under test."""


def before_the_next(monkeypatch, cls, name, action):
    """Call `action` just before the next call of that method. All patches are then undone."""
    method = getattr(cls, name)

    def interrupted(*arguments, **options):
        monkeypatch.undo()
        action()
        return method(*arguments, **options)

    monkeypatch.setattr(cls, name, interrupted)
