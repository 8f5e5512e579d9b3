"""Turns IR into a function of this process. The only module that loads LLVM."""

from __future__ import annotations

import ctypes
import hashlib
import threading
from collections.abc import Callable

import llvmlite
import llvmlite.binding as llvm

from sharded.kernels.compiled import cache

Function = Callable[[int, bytes], None]
"""Takes the address of a nest's table and the packed addresses of the streams. Releases the GIL."""

_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p)


class _Linker:
    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
        features = llvm.get_host_cpu_features().flatten()
        self._target = f"{llvmlite.__version__} {triple} {cpu} {features}\n"
        self._machine = llvm.Target.from_triple(triple).create_target_machine(cpu, features, jit=True)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._machine)
        self._functions: dict[str, Function] = {}
        self._lock = threading.Lock()

    def load(self, source: str) -> Function:
        name = "kernel_" + hashlib.sha256((self._target + source).encode()).hexdigest()
        with self._lock:
            if name not in self._functions:
                code = cache.read(name) or self._compile(name, source)
                self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
                self._engine.finalize_object()
                self._functions[name] = _SIGNATURE(self._engine.get_function_address(name))
            return self._functions[name]

    def _compile(self, name: str, source: str) -> bytes:
        # The IR is already vectorised and in registers, so it needs no pass before code generation.
        with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
            module.triple, module.data_layout = self._machine.triple, str(self._machine.target_data)
            module.get_function("kernel").name = name
            module.verify()
            code: bytes = self._machine.emit_object(module)
        cache.write(name, code)
        return code


def has_avx512() -> bool:
    return bool(llvm.get_host_cpu_features().get("avx512f"))


def has_executable_memory() -> bool:
    try:
        llvm.check_jit_execution()
    except OSError:
        return False
    return True


load = _Linker().load
