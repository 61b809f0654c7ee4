"""The target-independent passes, in order."""

import tvm

from qcompile import ops
from qcompile.graph import bindings_of, op_name, signature_of
from qcompile.passes.attention import fuse_attention
from qcompile.passes.attention_operands import fold_attention_operands
from qcompile.passes.batch_norm import fold_batch_norm
from qcompile.passes.bias import fold_bias
from qcompile.passes.block_weights import keep_block_weights
from qcompile.passes.channels_last import channels_last
from qcompile.passes.clamps import simplify_clamps
from qcompile.passes.common_subexpressions import merge_common_subexpressions
from qcompile.passes.compact_parameters import compact_parameters
from qcompile.passes.constant_channels import fold_constant_channels
from qcompile.passes.dead_channels import narrow_dead_channels
from qcompile.passes.dequantize import dequantize_graph
from qcompile.passes.expand_fake_quant import expand_fake_quant
from qcompile.passes.fake_quant_to_integer import fake_quant_to_integer
from qcompile.passes.flatten import permute_flattened_weights
from qcompile.passes.fold_constants import fold_constants
from qcompile.passes.fold_frames import fold_frames
from qcompile.passes.fold_padding import fold_padding
from qcompile.passes.half_weights import store_half_weights
from qcompile.passes.hoist_argmax import hoist_argmax
from qcompile.passes.hoist_quantize import hoist_quantize
from qcompile.passes.identities import remove_identities
from qcompile.passes.idle_fake_quants import remove_idle_fake_quants
from qcompile.passes.int16_operands import split_int16_operands
from qcompile.passes.integer_products import integer_products
from qcompile.passes.integer_sums import integer_sums
from qcompile.passes.join_slices import join_slices
from qcompile.passes.requantization import requantize_sums
from qcompile.passes.rewrite import Refusal
from qcompile.passes.round_trips import remove_round_trips
from qcompile.passes.scaled_operands import fold_operand_factors
from qcompile.passes.separate_pools import separate_pools
from qcompile.passes.sink_dequantize import sink_dequantize
from qcompile.passes.tables import tabulate
from qcompile.passes.tied_tables import share_tied_tables
from qcompile.passes.unit_scales import fold_unit_scales
from qcompile.passes.unread_channels import prune_channels
from qcompile.passes.whole_slices import reshape_whole_slices
from qcompile.passes.widened_codes import narrow_widened_codes
from qcompile.reporting.progress import progress


def optimize(
    module: tvm.IRModule, refusals: list[Refusal], dequantize: bool = False
) -> tvm.IRModule:
    """Turns an imported graph into a channels-last one in integers, or with `dequantize` in float.

    Adds to `refusals` one entry for each convolution, matmul or fake-quant that is not converted.
    """
    # Only trained graphs fold batch norms: other formats' runtimes leave them in float.
    trained = any(op_name(call) == ops.FAKE_QUANT for _, call in bindings_of(module["main"]))
    passes = [
        # Canonicalize.
        remove_identities(),
        merge_common_subexpressions(),
        fold_constants(),
        compact_parameters(),
        keep_block_weights(),
        # Convert between fake-quants and QDQ form; remaining fake-quants become plain ops.
        *([dequantize_graph(refusals)] if dequantize else []),
        simplify_clamps([]),
        remove_idle_fake_quants(),
        *([] if dequantize else [fake_quant_to_integer(refusals)]),
        expand_fake_quant([]),
        compact_parameters(),
        narrow_widened_codes(),
        fuse_attention(refusals),
        fold_attention_operands(),
        # Cancel transposes, and run data movement on quantized values.
        channels_last(),
        fold_attention_operands(),
        merge_common_subexpressions(),
        sink_dequantize(),
        fold_operand_factors(),
        sink_dequantize(),
        hoist_quantize(),
        remove_round_trips(),
        simplify_clamps([]),
        remove_identities(),
        fold_constants(),
        # Move arithmetic to integers.
        integer_products([]),
        *([] if dequantize else [split_int16_operands()]),
        integer_sums(),
        *([fold_batch_norm()] if trained else []),
        fold_bias(),
        requantize_sums(),
        narrow_dead_channels(),
        fold_padding(),
        fold_frames(),
        separate_pools(),
        hoist_argmax(),
        join_slices(),
        permute_flattened_weights(),
        merge_common_subexpressions(),
        fold_constants(),
        fold_constant_channels(),
        prune_channels(),
        tabulate(),
        *([] if dequantize else [fold_unit_scales()]),
        share_tied_tables(),
        reshape_whole_slices(),
        # This second run only collects the refusals of the layers that remain in float.
        integer_products([] if dequantize else refusals),
        *map(store_half_weights, signature_of(module).half_types),
    ]
    for each in progress("optimizing", passes):
        module = each(module)
    return module
