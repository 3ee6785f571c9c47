"""The built-in tool `python`, which runs the model's code in the sandbox."""

from outrider.config.grading import CodeConfig
from outrider.sandbox.sandbox import Sandbox

RUNNER = """
import ast, contextlib, io, traceback

def run(code):
    printed, namespace = io.StringIO(), {"__name__": "__main__"}
    try:
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            tree = ast.parse(code, "<code>")
            last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
            exec(compile(tree, "<code>", "exec"), namespace)
            value = last and eval(compile(ast.Expression(last.value), "<code>", "eval"), namespace)
            if value is not None:
                print(repr(value))
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            frames = traceback.walk_tb(error.__traceback__)
            lines = [line for frame, line in frames if frame.f_code.co_filename == "<code>"]
            where = f" (line {lines[-1]})" if lines else ""
            return False, f"{printed.getvalue()}{type(error).__name__}: {error}{where}"
    return True, printed.getvalue()
"""
"""Runs in the sandbox. As in a notebook, the value of a last expression is printed too."""


class PythonTool:
    """Runs each call in a new confined process, under the limits of `--code`."""

    def __init__(self, config: CodeConfig, workers: int | None) -> None:
        self.sandbox = Sandbox(config, workers)

    def python(self, code: str) -> str:
        """Run a Python program, and return what it prints. Each call starts afresh.

        Args:
            code: The program.
        """
        if not isinstance(code, str):
            raise TypeError("The code must be a string.")
        limit, result = self.sandbox.value(RUNNER, f"run({code!r})")
        if limit:
            raise RuntimeError(f"The program was stopped: {limit}.")
        succeeded, output = result
        if not succeeded:
            raise RuntimeError(output)
        return str(output).rstrip() or "The program printed nothing."

    def close(self) -> None:
        """Stop the sandbox's workers."""
        self.sandbox.close()
