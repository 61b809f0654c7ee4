"""What a library says of a variant's run-time sizes: its C tables, and its description."""

from qcompile.codegen.link.c_text import array, braces, counted, place, string
from qcompile.codegen.plan.calls import CallList
from qcompile.codegen.plan.carried import CarriedCell
from qcompile.codegen.plan.program import Variant
from qcompile.codegen.plan.sizes import SizeTable, advice_for
from qcompile.codegen.plan.steps import Binding
from qcompile.graph import Dim, Extent, dims
from qcompile.graph.dim_expressions import extent_as_data
from qcompile.graph.dims import SizeVariable
from qcompile.graph.signature import CarriedSize, SizeCondition


def described_extent(extent: Extent) -> object:
    if not isinstance(extent, Dim):
        return extent
    low, high = max(0, dims.least(extent)), dims.greatest(extent)
    return {"low": low, "high": high, "text": str(extent), "formula": extent_as_data(extent)}


def described_carried(size: CarriedSize) -> dict[str, object]:
    return vars(size.variable) | {"following": extent_as_data(size.following)}


def _cache_axes(variant: Variant) -> list[tuple[int, int]]:
    """The inputs and axes, such as a mask's, that are as long as a state is after the call."""
    equal = [x.left - x.right for x in _conditions_before_any_step(variant) if not x.at_most]
    differences = [*equal, *(0 - each for each in equal)]
    return [
        (index, axis)
        for index, shape in enumerate(variant.shapes[: len(variant.inputs)])
        for axis, extent in enumerate(shape)
        if isinstance(extent, Dim)
        and any(extent - cell.size.following in differences for cell in variant.carried)
    ]


def described_sizes(variant: Variant) -> dict[str, object]:
    """The fields that a variant's description has only if it has run-time sizes."""
    if not variant.variables:
        return {}
    conditions = [
        {"difference": extent_as_data(each.left - each.right), "at_most": each.at_most}
        for each in _conditions_before_any_step(variant)
    ]
    return {
        "dimensions": [vars(each) for each in variant.given],
        "conditions": conditions,
        "carried": [described_carried(cell.size) for cell in variant.carried],
        "cache_axes": _cache_axes(variant),
        "flags": list(variant.flags.items()),
    }


def sizing(variant: Variant, table: SizeTable) -> str:
    """A pointer to a `qc_sizing`. The table must not grow afterwards."""
    if not variant.variables:
        return "NULL"
    extents = [extent for shape in variant.shapes for extent in shape]
    given = extents[: sum(len(port.shape) for port in variant.inputs)]

    def dimension(variable: SizeVariable) -> str:
        return str(given.index(dims.of_factor(variable)) if variable in variant.given else -1)

    def bound(extent: Extent) -> Extent:
        known = variant.counted.isdisjoint(dims.variables_of(extent))
        return extent if known else dims.greatest(extent)

    fields = [
        counted("int32_t", [dimension(variable) for variable in variant.variables]),
        len(given),
        len(extents),
        array("qc_size", (str(table.reference(extent)) for extent in extents)),
        array("qc_size", (str(table.reference(bound(extent))) for extent in extents)),
        array("char *const", (string(str(extent)) for extent in given)),
        conditions_on_entry(variant, variant, table),
        counted("qc_carried", [_carried(cell, table) for cell in variant.carried]),
        counted("qc_input_axis", [braces(*each) for each in _cache_axes(variant)]),
    ]
    formulas = [braces(*map(int, formula)) for formula in table.formulas]
    return "&(const qc_sizing)" + braces(*fields, counted("qc_formula", formulas))


def _carried(cell: CarriedCell, table: SizeTable) -> str:
    variable = cell.size.variable
    return braces(
        table.variables.index(variable),
        int(cell.is_given),
        int(cell.starts_as_given),
        cell.index,
        variable.low,
        variable.high,
        table.reference(cell.size.following),
        string(variable.name),
    )


def binding(bound: Binding, variant: Variant, table: SizeTable) -> str:
    """A pointer to a `qc_count`."""
    variable = bound.count.variable
    return "&(const qc_count)" + braces(
        place(bound.block),
        table.variables.index(variable),
        variable.low,
        variable.high,
        string(bound.count.message),
        _conditions(bound.conditions, variant, table),
    )


def conditions_on_entry(work: CallList, variant: Variant, table: SizeTable) -> str:
    """The `qc_conditions` to check before the first step of the variant, or of a body in it."""
    return _conditions(_conditions_before_any_step(work), variant, table)


def _conditions_before_any_step(work: CallList) -> list[SizeCondition]:
    own = {count.variable for count in work.counts}
    return [x for x in work.conditions if own.isdisjoint(dims.variables_of(x.left, x.right))]


def _conditions(conditions: list[SizeCondition], variant: Variant, table: SizeTable) -> str:
    entries = [
        braces(
            table.slot(each.left),
            table.slot(each.right),
            int(each.at_most),
            string(each.place),
            string(advice_for(each, [each, *variant.conditions])),
        )
        for each in conditions
    ]
    return braces(counted("qc_condition", entries))
