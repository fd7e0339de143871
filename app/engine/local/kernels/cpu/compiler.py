"""Python functions as parts of a compiled program.

numba would optimise each function, and turn it into machine code, together with everything that it calls. A kernel
stops at LLVM's intermediate code, so that this work is done once, for the whole entry point.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import TypeVar, cast

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils, compiler
from numba.core.base import BaseContext
from numba.core.codegen import JITCodeLibrary, get_host_cpu_features
from numba.core.registry import cpu_target
from numba.core.typing import Signature
from numba.extending import intrinsic

# Of the CPU that the code is for: this one, unless NUMBA_CPU_FEATURES names another.
FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")

# What an intrinsic returns: its types, and a function that writes its instructions.
Emitter = Callable[[BaseContext, ir.IRBuilder, Signature, list[ir.Value]], ir.Value | None]
Definition = tuple[Signature, Emitter]

_Function = TypeVar("_Function", bound=Callable[..., object])


class _Unoptimised(JITCodeLibrary):
    def _optimize_functions(self, module: binding.ModuleRef) -> None:
        pass

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@cache
def lowered(function: Callable[..., object], arguments: tuple[types.Type, ...]) -> compiler.CompileResult:
    """With no reference counts, no checks for division by zero, and no wrapper for Python."""
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.nrt, flags.error_model = False, "numpy"
    typing, target = cpu_target.typing_context, cpu_target.target_context
    library = _Unoptimised(target.codegen(), function.__name__)
    return compiler.compile_extra(typing, target, function, arguments, None, flags, {}, library=library)


def kernel(function: _Function) -> _Function:
    """For a function that only compiled code calls."""

    def define(_: object, *arguments: types.Type) -> Definition:
        result = lowered(function, tuple(map(types.unliteral, arguments)))

        def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]) -> ir.Value:
            context.add_linking_libs([result.library])
            return context.call_internal(builder, result.fndesc, result.signature, values)

        return result.signature.replace(), emit

    typing = inspect.Parameter("_", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = [typing, *inspect.signature(function).parameters.values()]
    vars(define)["__signature__"], define.__name__ = inspect.Signature(parameters), function.__name__
    return cast(_Function, intrinsic(define))


def call(builder: ir.IRBuilder, name: str, returns: ir.Type, *arguments: ir.Value) -> ir.Value:
    """A function of LLVM's own, or of a C library."""
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)
