from conformance.entry import FLOATS, Operator, Refusal
from conformance.schedules import Sizes


def thresholds(device, pack):
    """Both sides of a vector of lines, of each algorithm and of what a block holds. tests/test_fft.py has more."""
    short = [(rows, width) for rows, width in zip((1, 15, 16, 17, 300, 33), (1, 2, 3, 16, 17, 94), strict=True)]
    return [*short, (70, 400), (19, 1009), (2, 1024), (1, 4099), (2, 32768)]


def schedules(device, pack):
    """Mixed radix, Rader and Bluestein; then a line at a time on the CPU, and a cluster and cuFFT on a GPU."""
    return [(19, 400), (17, 74), (18, 94), (1, 32768), (1, 70001)]


def short_thresholds(device, pack):
    return [(1, 1), (3, 2), (5, 17), (2, 94), (3, 400)]


def short_schedules(device, pack):
    return [(3, 40), (2, 47)]


def input_of(name, draw, *shape, dim=-1):
    """The usual input for a signal of that shape."""
    if name.startswith("rfft"):
        return draw.data(*shape)
    shape = list(shape)
    if name.startswith("irfft"):
        shape[dim] = shape[dim] // 2 + 1
    return draw.complex(*shape)


def forms_along_one(name):
    forms = {
        "last axis": lambda draw, rows, width: {"input": input_of(name, draw, rows, width), "n": width},
        "inner axis": lambda draw, rows, width: {
            "input": input_of(name, draw, 2, width, rows, dim=1),
            "n": width,
            "dim": 1,
            "norm": "ortho",
        },
        "padded": lambda draw, rows, width: {"input": input_of(name, draw, rows, width // 2 + 1), "n": width},
        "trimmed": lambda draw, rows, width: {
            "input": input_of(name, draw, rows, width + 5),
            "n": width,
            "norm": "forward",
        },
    }
    if name != "rfft":
        forms["real input"] = lambda draw, rows, width: {"input": draw.data(rows, width), "n": width}
    return forms


def forms_along_several(name):
    return {
        "last two": lambda draw, rows, width: {"input": input_of(name, draw, rows, 6, width), "s": (6, width)},
        "padded and trimmed": lambda draw, rows, width: {
            "input": input_of(name, draw, width + 3, rows, 5, 4, dim=0),
            "s": (3, 7, width),
            "dim": (3, 2, 0),
            "norm": "ortho",
        },
        "real input": lambda draw, rows, width: {
            "input": draw.data(5, rows, width),
            "s": (width + 2, 4),
            "dim": (-1, 0),
            "norm": "forward",
        },
    }


def entry(name):
    several = name.endswith("n")
    refusals = {
        "unknown norm": Refusal(lambda a: {"norm": "unitary"}, ("norm", "unitary"), RuntimeError),
        "dim out of range": Refusal(lambda a: {"dim": (0, 3) if several else 3}, ("dim", "3"), IndexError),
    }
    if several:
        refusals["length of 0"] = Refusal(lambda a: {"s": (4, 0)}, ("s", "0"), RuntimeError)
        refusals["too many lengths"] = Refusal(lambda a: {"s": (2, 2, 2, 2)}, ("s", "4"), RuntimeError)
        refusals["too few dims"] = Refusal(lambda a: {"dim": (0,)}, ("s", "dim"), RuntimeError)
        refusals["repeated dim"] = Refusal(lambda a: {"dim": (2, -1)}, ("dim", "2"), RuntimeError)
    else:
        refusals["length of 0"] = Refusal(lambda a: {"n": 0}, ("n", "0"), RuntimeError)
        refusals["negative length"] = Refusal(lambda a: {"n": -4}, ("n", "-4"), RuntimeError)
    if name.startswith("rfft"):
        refusals["complex input"] = Refusal(lambda a: {"input": a["input"] * 1j}, ("input", "complex64"), RuntimeError)
    return Operator(
        name,
        forms_along_several(name) if several else forms_along_one(name),
        sizes=Sizes(short_thresholds, short_schedules) if several else Sizes(thresholds, schedules),
        refusals=refusals,
        dtypes=FLOATS if name in ("fft", "rfft", "rfftn") else FLOATS[:1],
        differentiable=("input",),
        in_place=() if "rfft" in name else (("input",),),
        promotes_integers=True,
        # Which parts of a line's spectrum a NaN spares depends on the algorithm.
        propagates_nan=False,
    )


ENTRIES = [entry(name + suffix) for name in ("fft", "ifft", "rfft", "irfft") for suffix in ("", "n")]
