"""Runs a graph through TVM's own pipeline, with none of our passes or schedules."""

import tvm
from tvm import relax

from qcompile import ops
from qcompile.graph import op_name, operands_of


def _legalize(builder, call):
    definition = ops.DEFINITIONS[op_name(call)]
    arguments = definition.arguments(call)
    return builder.call_te(
        lambda *tensors: definition.expression(*tensors, **arguments),
        *operands_of(call),
        primfunc_name_hint="kernel",
    )


def with_our_expressions(module):
    """Gives Relax's own ops the expressions in `DEFINITIONS` instead of TVM's."""
    return relax.transform.LegalizeOps(dict.fromkeys(ops.DEFINITIONS, _legalize))(module)


def run(module, *inputs):
    # The host's own CPU, so that an FMA is there to be misused.
    target = {"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()}
    machine = relax.VirtualMachine(relax.build(module, tvm.target.Target(target)), tvm.cpu())
    return [result.numpy() for result in machine["main"](*map(tvm.runtime.tensor, inputs))]
