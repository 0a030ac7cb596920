"""`%%torchsan`, for IPython and Jupyter."""

import argparse
import ast
import contextlib
import shlex
from types import CodeType
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from torchsan.config.flags import add_flags
from torchsan.integrations.block import watch
from torchsan.supervisor import BrokenDriver


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\n{self.format_usage()}")


def register(shell: InteractiveShell) -> None:
    parser = _Parser("%%torchsan", description="Run the cell under torchsan's checks.", add_help=False)
    add_flags(parser.add_argument, "gpus", "gpu_memory", "keep_going", "ignore", "disable")
    parser.add_argument("--into", metavar="NAME", help="keep the findings in this variable")

    def torchsan(line: str, cell: str) -> Any:
        __tracebackhide__ = True
        options = vars(parser.parse_args(shlex.split(line, comments=True)))
        variable = options.pop("into")
        if variable is not None and not variable.isidentifier():
            parser.error(f"--into takes the name of a variable, not {variable!r}")
        statements, result = _compiled(shell, cell)
        with contextlib.ExitStack() as stack:
            try:
                findings = stack.enter_context(watch(**options))
            except (ValueError, BrokenDriver) as error:
                raise UsageError(str(error)) from None
            if variable:
                shell.user_ns[variable] = findings
            exec(statements, shell.user_global_ns, shell.user_ns)
            return eval(result, shell.user_global_ns, shell.user_ns) if result else None

    torchsan.__doc__ = parser.format_help()
    shell.register_magic_function(torchsan, "cell")


def _compiled(shell: Any, cell: str) -> tuple[CodeType, CodeType | None]:
    """Compile the cell's statements, and the expression whose value it shows."""
    source = shell.transform_cell(f"# %%torchsan\n{cell}")  # The first line keeps the others' numbers.
    file = shell.compile.cache(source, _cell_number(shell))
    tree = shell.transform_ast(shell.compile.ast_parse(source, filename=file))
    last = tree.body[-1] if tree.body else None
    if not isinstance(last, ast.Expr) or cell.rstrip().endswith(";"):
        return shell.compile(tree, file, "exec"), None
    tree.body.pop()
    return shell.compile(tree, file, "exec"), shell.compile(ast.Expression(last.value), file, "eval")


def _cell_number(shell: InteractiveShell) -> int:
    """Count the inputs so far. Some versions of IPython have already raised `execution_count`."""
    return len(shell.user_ns.get("In", ())) - 1
