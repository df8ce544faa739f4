"""Finds the handlers that return without having done their work."""

import inspect


def check_done(result: object) -> None:
    """Raises if the work is not done. Returning an error means the same as raising it."""
    if isinstance(result, BaseException):
        raise result
    if isinstance(result, type) and issubclass(result, BaseException):
        raise TypeError(f"the handler returned the class {result.__name__}: raise an instance")
    if inspect.isawaitable(result) or inspect.isgenerator(result) or inspect.isasyncgen(result):
        if inspect.iscoroutine(result):
            result.close()
        raise TypeError(
            f"the handler returned an unfinished {type(result).__name__}: "
            "make it a `def` or an `async def` that does the work before it returns"
        )
