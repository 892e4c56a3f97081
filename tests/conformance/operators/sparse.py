import math

import torch

import ridgeline
from conformance import schedules
from conformance.entry import FLOATS, Operator, Refusal
from ridgeline import reference

DTYPES = (torch.float32, torch.int32, torch.int64, *FLOATS[1:])


def indices(draw, kind, *shape, high, dim=0, dtype=torch.int64):
    uniform = draw.uniform(*shape).double()
    values = ((uniform**6 if kind == "skewed" else uniform) * high).to(dtype)
    if kind in ("sorted", "reversed"):
        return values.sort(dim, descending=kind == "reversed").values
    return values.fill_(high - 1) if kind == "constant" else values


def values(draw, kind, *shape):
    drawn = draw.data(*shape)
    return drawn.fill_(math.nan) if kind == "nan" and drawn.is_floating_point() else drawn


def scatter(kind="random", *, dim=0, expanded=False, spread=0.4, batch=(), margin=0, index_dtype=torch.int64):
    """There are `spread` targets for each index. `src` and `input` are larger than `index` by `margin`."""

    def form(draw, rows, width):
        shape = [rows, *batch, width]
        table = [size + margin for size in shape]
        table[dim] = int(shape[dim] * spread) + 2
        distinct = [*shape[:-1], 1] if expanded else shape
        return {
            "src": values(draw, kind, *(size + margin for size in shape)),
            "input": draw.data(*table),
            "dim": dim,
            "index": indices(draw, kind, *distinct, high=table[dim], dim=dim, dtype=index_dtype),
            "expanded": expanded,
        }

    return form


def slices(kind="random", *, dim=0, spread=0.4, batch=(), index_dtype=torch.int64, **options):
    def form(draw, rows, width):
        shape = [*batch, rows, width]
        table = list(shape)
        table[dim] = int(shape[dim] * spread) + 2
        return {
            "source": values(draw, kind, *shape),
            "input": draw.data(*table),
            "dim": dim,
            "index": indices(draw, kind, shape[dim], high=table[dim], dtype=index_dtype),
            **options,
        }

    return form


def product(kind="random", *, degree=5, index_dtype=torch.int32, vector=False):
    """`kind` describes both the entries' rows and their columns, which repeat."""

    def form(draw, rows, width):
        entries, inner = int(rows * degree), rows // 2 + 3
        entry_rows = indices(draw, kind, entries, high=rows).sort().values
        return {
            "dense": values(draw, kind, inner) if vector else values(draw, kind, inner, width),
            "values": draw.bias(entries),
            "crow_indices": torch.searchsorted(entry_rows, torch.arange(rows + 1)).to(index_dtype),
            "col_indices": indices(draw, kind, entries, high=inner, dtype=index_dtype),
        }

    return form


def expanding(scatter_add):
    """The suite would pack an index that a form had expanded."""

    def call(src, input, dim, index, expanded, out=None):
        return scatter_add(input, dim, index.expand_as(src) if expanded else index, src, out=out)

    return call


def of_parts(spmm):
    return lambda dense, values, crow_indices, col_indices: spmm((crow_indices, col_indices, values), dense)


def with_element(name, place, value):
    def change(arguments):
        changed = arguments[name].clone(memory_format=torch.contiguous_format)
        changed.view(-1)[place] = value
        return {name: changed}

    return change


def bad_element(name, place, value):
    """On the GPU these are device assertions, which test_sparse.py meets in a subprocess."""
    return Refusal(with_element(name, place, value), (name, str(value)), IndexError, devices=("cpu",))


# Rows are entries (or, for spmm, a fifth of them). Widths are around the teams of the GPU and the tiles of the CPU.
def _thresholds(device, pack):
    widths = [1, 2, 3, pack, 15, 16, 17, 8 * pack, 9 * pack, 127, 128, 129, 33 * pack, 257]
    return [
        *[(rows, 24) for rows in (1, 2, 51, 52, 205, 1023, 1024, 1025)],
        *[(67, width) for width in widths],
        (3, 4100),
        (9001, 1),
        (4099, 2 * pack),
        (70001, 1),
    ]


def _schedules(device, pack):
    return [(9, 24), (1100, 9 * pack), (40, 33 * pack), (21000, 1)]


SIZES = schedules.Sizes(_thresholds, _schedules)
KINDS = ("sorted", "reversed", "constant", "skewed", "nan")
SCATTER_REFUSALS = {
    "dim out of range": Refusal(lambda a: {"dim": 2}, ("dim", "2"), IndexError),
    "float index": Refusal(lambda a: {"index": a["index"].float()}, ("index", "float32")),
    "index too large": bad_element("index", -1, 4),
    "negative index": bad_element("index", 3, -1),
    "index beyond 32 bits": bad_element("index", 0, 2**32),
}

ENTRIES = [
    Operator(
        "scatter_add",
        {
            "general": scatter(),
            "rows": scatter(expanded=True),
            "last axis": scatter(dim=-1, index_dtype=torch.int32),
            "few targets": scatter(spread=0.01),
            "many targets": scatter("skewed", spread=9),
            "batches of rows": scatter(dim=1, expanded=True, batch=(3,), spread=1),
            "small index": scatter(dim=1, margin=2),
            **{kind: scatter(kind) for kind in KINDS},
        },
        sizes=SIZES,
        refusals={
            **SCATTER_REFUSALS,
            "short src": Refusal(lambda a: {"src": a["src"][:5]}, ("src", "5")),
            "narrow input": Refusal(lambda a: {"input": a["input"][:, :15]}, ("input", "15")),
            "flat index": Refusal(lambda a: {"index": a["index"][0]}, ("index", "16")),
            "other dtype": Refusal(lambda a: {"src": a["src"].half()}, ("src", "float16")),
        },
        dtypes=DTYPES,
        differentiable=("src", "input"),
        in_place=(("input",),),
        uses_atomics=True,
        function=expanding(ridgeline.scatter_add),
        definition=expanding(reference.scatter_add),
    ),
    Operator(
        "index_add",
        {
            "rows": slices(),
            "scaled columns": slices(dim=-1, alpha=-3, index_dtype=torch.int32),
            "many targets": slices(spread=9, alpha=2),
            "middle axis": slices("skewed", dim=1, batch=(2,)),
            **{kind: slices(kind) for kind in KINDS},
        },
        sizes=SIZES,
        refusals={
            **SCATTER_REFUSALS,
            "short index": Refusal(lambda a: {"index": a["index"][:5]}, ("source", "5")),
            "narrow source": Refusal(lambda a: {"source": a["source"][:, :15]}, ("source", "15")),
            "matrix index": Refusal(lambda a: {"index": a["index"].view(2, 3)}, ("index", "3"), IndexError),
        },
        dtypes=DTYPES,
        differentiable=("source", "input"),
        in_place=(("input",),),
        uses_atomics=True,
    ),
    Operator(
        "spmm",
        {
            "random": product(),
            "vector": product("skewed", vector=True),
            "mostly empty": product(degree=0.05, index_dtype=torch.int64),
            "wide indices": product(index_dtype=torch.int64),
            **{kind: product(kind) for kind in KINDS},
        },
        sizes=SIZES,
        refusals={
            "short values": Refusal(lambda a: {"values": a["values"][:29]}, ("values", "29")),
            "batch of dense": Refusal(lambda a: {"dense": a["dense"].view(6, 2, 8)}, ("dense", "8")),
            "float columns": Refusal(lambda a: {"col_indices": a["col_indices"].float()}, ("col_indices", "float32")),
            "no pointers": Refusal(lambda a: {"crow_indices": a["crow_indices"][:0]}, ("crow_indices", "0")),
            "column too large": bad_element("col_indices", -1, 6),
            "negative column": bad_element("col_indices", 0, -1),
            "late start": bad_element("crow_indices", 0, 1),
            "falling pointers": bad_element("crow_indices", 3, -5),
            "pointer beyond the entries": bad_element("crow_indices", 2, 1000),
            "late end": bad_element("crow_indices", -1, 31),
        },
        differentiable=("dense", "values"),
        weights=("values",),
        not_laid_out=("crow_indices",),
        function=of_parts(ridgeline.spmm),
        definition=of_parts(reference.spmm),
    ),
]
