"""Compiles a layout's routines, for the kernels to call."""

from dataclasses import replace
from typing import Any

from llvmlite import binding

from phalanx_shard.kernels.cpu.jit import kept_alive
from phalanx_shard.kernels.cpu.linear import Routines
from phalanx_shard.kernels.cpu.quantized.emitter import Emitter
from phalanx_shard.kernels.cpu.quantized.instructions import Processor
from phalanx_shard.quantization.layout import BLOCK, Layout


def routines_for(layout: Layout, depth: int, processor: Processor, rounds_inputs: bool) -> Routines:
    engine, record_bytes = _compiled(replace(layout, group_size=0), processor, rounds_inputs)
    prepare, multiply, read_output = map(engine.get_function_address, Routines._fields[:3])
    return Routines(prepare, multiply, read_output, record_bytes, depth // BLOCK, layout.group_size // BLOCK)


def target_machine(processor: Processor) -> Any:
    target = binding.Target.from_triple(processor.triple)
    return target.create_target_machine(processor.name, ",".join(sorted(processor.features)), opt=2, jit=True)


@kept_alive
def _compiled(layout: Layout, processor: Processor, rounds_inputs: bool) -> tuple[Any, int]:
    """There is no cache on disk: the code needs no optimizer, and takes a tenth of a second."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    emitter = Emitter(layout, processor, rounds_inputs)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(emitter.module)), target_machine(processor))
    engine.finalize_object()
    return engine, emitter.record_bytes
