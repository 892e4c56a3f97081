"""Runs one case and checks all that can be seen of it: results, gradients, operands and the memory around them."""

import contextlib
import functools
from dataclasses import replace

import torch

from conformance.accuracy import same_bits, shortfall
from conformance.cases import GRADIENT, OUT, differentiate, outputs_of, problem_of, seed_generator, tensors_in
from conformance.entry import INEXACT
from conformance.layouts import GUARD_BYTES, Placed, fetch

# The rounding error of a few values is too noisy to compare with PyTorch's. A result that misses the bound is
# therefore measured again, by the same bound, joined with those of this many further draws.
FURTHER_DRAWS = 15
FAILURES_REPORTED = 5


@contextlib.contextmanager
def deterministic(enabled=True):
    """PyTorch's deterministic mode, which also fills every new tensor with NaN."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn" if enabled else before)
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


def check(operator, case, device, *, edit=None, sanitizing=False):
    """Raises AssertionError unless the operator keeps its contract for this case.

    When `sanitizing`, only the operator's kernels run on the device, and each tensor ends where its allocation does.
    """

    def attempt(seed):
        seeded = replace(case, seed=seed)
        problem = problem_of(operator, seeded, device, edit)
        return problem, _Trial(problem, seeded, sanitizing).run()

    try:
        _judge(attempt, case.seed, "cpu" if sanitizing else device)
    except Exception as error:
        error.add_note(f"check({operator}, {case}, {device!r})")
        raise


def check_all(operator, cases, device, **options):
    """Checks each case and reports several failures at once: their pattern points to the schedule at fault."""
    failures = []
    for case in cases:
        try:
            check(operator, case, device, **options)
        except AssertionError as error:
            failures.append("\n    ".join((str(error).partition("\n")[0], *error.__notes__)))
            if len(failures) == FAILURES_REPORTED:
                break
    assert not failures, "\n".join(failures)


def assert_results(problem, results):
    """Judges results that were computed some other way, as under torch.compile."""
    (results,) = fetch(results)
    assert results.keys() == problem.truth.keys()
    if problem.operator.compare:
        problem.operator.compare(results, problem.truth, problem.arguments)
        return
    for name in results:
        complaint = _complaint(name, [(problem, results)], problem.device)
        assert complaint is None, f"{problem.operator}, {problem.case}: {name} {complaint}"


class _Trial:
    """A call that records gradients and its backward pass, then a call that does not, with `out=` if there is one."""

    def __init__(self, problem, case, sanitizing):
        self.problem, self.case, self.sanitizing = problem, case, sanitizing
        self.operator, self.device = problem.operator, problem.device
        self.placed = {}
        self.written = {}  # the name of the result that each writable operand holds

    def run(self):
        arguments = dict(self.problem.arguments)
        for name, values in tensors_in(arguments).items():
            laid_out = name in self.problem.laid_out
            arguments[name] = self._place(name, values, name) if laid_out else values.to(self.device, copy=True)
        with deterministic(not (self.sanitizing or self.operator.uses_atomics)):
            results = differentiate(self._call, arguments, self.problem.differentiated, self._place_incoming)
            if self.operator.takes_out:
                self._call_with_out(arguments, results)
            elif self.problem.differentiated:
                results |= {f"{n} without gradients": out for n, out in outputs_of(self._call(**arguments)).items()}

        results, buffers = fetch(results, {name: placed.buffer for name, placed in self.placed.items()})
        for name, placed in self.placed.items():
            if name in self.written:
                results[self.written[name]] = placed.view_of(buffers[name])
                assert placed.only_view_changed(buffers[name]), f"memory around {name} was written"
            else:
                assert placed.is_unchanged(buffers[name]), f"{name} or the memory around it was written"
        return results

    def _call(self, **arguments):
        if self.operator.random:
            seed_generator(self.device, self.case.seed)
        return self.operator.ours(**arguments)

    def _place(self, name, like, layout_key):
        layout, guard_bytes = self.case.layout_of(layout_key), 0 if self.sanitizing else GUARD_BYTES
        self.placed[name] = Placed(like, layout, self.device, filled=layout_key != OUT, guard_bytes=guard_bytes)
        return self.placed[name].view

    def _place_incoming(self, outputs):
        return {
            name: self._place(f"the gradient of {name}", values.to(outputs[name].dtype), GRADIENT)
            for name, values in self.problem.incoming.items()
        }

    def _call_with_out(self, arguments, results):
        outs = {}
        for name in (name for name in results if name.startswith("output")):
            index = int(name.split()[1])
            target = self.case.out_is[index] if self.case.out_is else f"out for {name}"
            outs[index] = arguments[target] if self.case.out_is else self._place(target, results[name], OUT)
            self.written[target] = f"{name} through out"
        versions = [out._version for out in outs.values()]
        count = self.operator.outputs
        returned = self._call(**arguments, out=outs[0] if count == 1 else tuple(map(outs.get, range(count))))
        for out, version, output in zip(outs.values(), versions, outputs_of(returned).values(), strict=True):
            assert output is out, "the call did not return its out"
            assert out._version > version or out.numel() == 0, "the write to out did not bump its version"


def _judge(attempt, seed, pytorch_device):
    problem, results = first = attempt(seed)
    assert problem.truth.keys() <= results.keys(), f"expected {list(problem.truth)}, got {list(results)}"
    if problem.operator.compare:
        for repeated in (False, True):
            chosen = {_truth_name(name): r for name, r in results.items() if repeated or name in problem.truth}
            problem.operator.compare(chosen, problem.truth, problem.arguments)
        return
    further = functools.cache(lambda: [attempt(seed + 1000 * (draw + 1)) for draw in range(FURTHER_DRAWS)])
    for name, result in results.items():
        expected_shape = problem.truth[_truth_name(name)].shape
        assert result.shape == expected_shape, f"{name} has shape {result.shape}, not {expected_shape}"
        complaint = _complaint(name, [first], pytorch_device)
        if complaint is not None:
            assert _complaint(name, [first, *further()], pytorch_device) is None, f"{name} {complaint}"


def _truth_name(name):
    return name.removesuffix(" through out").removesuffix(" without gradients")


def _complaint(name, attempts, pytorch_device):
    """How the result `name` of these (problem, results) pairs, taken together, misses the contract."""
    key, operator = _truth_name(name), attempts[0][0].operator

    def joined(pick):
        parts = [pick(problem, results) for problem, results in attempts]
        return parts[0] if len(parts) == 1 else torch.cat([part.reshape(-1) for part in parts])

    ours, truth = joined(lambda _, results: results[name]), joined(lambda problem, _: problem.truth[key])
    if operator.exact or ours.dtype not in INEXACT:
        return None if same_bits(ours, truth) else "differs from the definition"
    return shortfall(
        ours,
        truth,
        lambda: joined(lambda problem, _: problem.pytorch(pytorch_device)[key]),
        error_bound=operator.error_bound and operator.error_bound(key, ours.dtype),
        signal=joined(lambda problem, _: problem.signal[key]) if attempts[0][0].signal else None,
    )
