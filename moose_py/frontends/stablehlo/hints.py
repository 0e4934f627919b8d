"""Lists the attributes that have no effect on what a module computes. Any other must be read by its op's handler."""

from __future__ import annotations

from collections.abc import Iterable

# Each value is a list of attribute names. Each key is the reason for ignoring them, or in `_ON_ONE_OP` their op.
_ON_ANYTHING = {
    "They place, shard, lay out or schedule the work": """mhlo.sharding sdy.sharding mhlo.frontend_attributes
        mhlo.layout_mode mhlo.memory_kind xla_shape result_layout execution_thread no_inline""",
    "They record where a value came from": "mhlo.original_value",
}
_ON_OPS = {
    "They ask a backend for a precision, which here is the dtype's": "algorithm precision_config result_accuracy",
    "They promise something that a backend may exploit": """indices_are_sorted unique_indices
        known_expanding_dimensions known_nonexpanding_dimensions""",
}
_ON_ONE_OP = {
    "approx_top_k": "aggregate_to_topk is_fallback recall_target reduction_input_size_override top_k",  # it is exact
    "broadcast": "broadcast_sizes",  # the result's type repeats it
    "call": "arg_attrs res_attrs",
    "composite": "composite_attributes name num_composite_regions version",  # the decomposition is its meaning
    "copy": "cross_program_prefetch_index sharding",
    "dynamic_slice": "slice_sizes",  # the result's type repeats it
    "map": "dimensions",  # which must be all of them, in order
    "top_k": "is_stable",  # it always is
}
_ON_SYMBOLS = {  # modules, functions, and their arguments and results
    "They declare it": "sym_name sym_visibility function_type arg_attrs res_attrs",
    "They matter only to collectives and dynamic shapes, which are refused": """mhlo.num_partitions mhlo.num_replicas
        mhlo.is_dynamic mhlo.dynamic_parameter_bindings mhlo.is_same_data_across_replicas mhlo.parameter_replication""",
    "They are for a backend's use of memory and devices": """mhlo.cross_program_prefetches mhlo.input_output_alias
        mhlo.use_auto_spmd_partitioning mhlo.spmd_output_sharding mhlo.spmd_parameters_shardings
        mhlo.xla_entry_computation_parameter_layouts mhlo.xla_entry_computation_parameter_tiles
        mhlo.xla_entry_computation_result_layout mhlo.xla_entry_computation_result_tiles""",
}
_EXPORTERS = ("jax.", "tf.", "tf_saved_model.", "torch.")  # prefixes of attributes that only the exporter reads

_FOR_OPS = {name for names in (*_ON_ANYTHING.values(), *_ON_OPS.values()) for name in names.split()}
_FOR_SYMBOLS = {name for names in (*_ON_ANYTHING.values(), *_ON_SYMBOLS.values()) for name in names.split()}


def has_no_effect(op: str, attribute: str) -> bool:
    """Return whether an attribute of an op may be ignored."""
    return attribute in _FOR_OPS or attribute in _ON_ONE_OP.get(op, "").split()


def unknown_on_symbol(attributes: Iterable[str]) -> list[str]:
    """List the attributes of a module, a function or an argument that are not known to have no effect."""
    return [name for name in attributes if name not in _FOR_SYMBOLS and not name.startswith(_EXPORTERS)]


def unknown_cause(attributes: Iterable[str]) -> str:
    """Return the reason for refusing those attributes."""
    names = ", ".join(f"`{name[:80]}`" for name in attributes)
    return f"it is not known what the attribute {names} does. If it does not change any value, remove it"
