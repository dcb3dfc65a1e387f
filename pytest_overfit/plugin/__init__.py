"""The pytest plugin."""


class Plugin:
    """Restricts `dir()` to hooks, because pytest inspects every attribute at start-up."""

    def __dir__(self) -> list[str]:
        return [name for name in vars(type(self)) if name.startswith("pytest_")]
