"""From the `target` and `backend` options, and the graph, to the back ends that are worth building with."""

from importlib import import_module

from graphopt.backends.base import Backend, Job
from graphopt.errors import OptionError, UnsupportedError
from graphopt.ir import Graph, Node
from graphopt.ir.build import is_op
from graphopt.ir.sizes import compute, product
from graphopt.ir.work import multiplications
from graphopt.passes import Context
from graphopt.runtime.interpreted import InterpretedRunner
from graphopt.runtime.runner import Runner
from graphopt.samples import sizes_of
from graphopt.summary import some

BACKENDS = ("auto", "tvm", "onnxruntime")
_GENERAL_SHARE = 0.005  # of the multiplications; the general kernel is far slower than a tuned one


class _Interpreter(Backend):
    has_int8, cache_bits = False, ()

    def build(self, job: Job) -> Runner:
        return InterpretedRunner(job.graph, job.constants.arrays())


class Target:
    def __init__(self, target: str, backend: str) -> None:
        """Refuses what cannot work here before any work is done."""
        self.device, _, self.architecture = str(target).partition(":")
        if target != "cpu" and self.device != "cuda":
            raise OptionError(
                f"target is 'cpu', 'cuda', or 'cuda' with an architecture, as in 'cuda:sm_90', not {target!r}"
            )
        if backend not in BACKENDS:
            raise OptionError(f"backend is one of {', '.join(BACKENDS)}, not {backend!r}")
        self.asked, self._first = backend, self._onnx() if backend == "onnxruntime" else self._tvm()

    def backends(self, graph: Graph, context: Context) -> list[Backend]:
        """With two, the faster is for timing to find."""
        if foreign := graph.find("foreign"):
            return [self._for_foreign(foreign, context)]
        is_in_doubt = (self.asked, self.device) == ("auto", "cpu") and _leans_on_general_kernel(graph, context)
        return [self._first, self._onnx()] if is_in_doubt else [self._first]

    def _for_foreign(self, nodes: list[Node], context: Context) -> Backend:
        def named(nodes: list[Node]) -> str:
            return some([f"{node.attrs['name']} in {node.origin}" for node in nodes])

        if self.asked == "tvm":
            raise UnsupportedError(f"graphopt has no kernel for {named(nodes)}; leave the back end at 'auto'")
        if not (rare := [node for node in nodes if not node.args[1]]):
            context.note(f"the model runs on ONNX Runtime, as graphopt has no kernel for {named(nodes)}")
            return self._onnx()
        reason = f"neither graphopt nor ONNX Runtime has a kernel for {named(rare)}"
        if (self.asked, self.device) != ("auto", "cpu"):
            raise UnsupportedError(f"{reason}; compute that outside the model, or leave the target and back end unset")
        context.note(f"the model runs on PyTorch, in float32, as {reason}")
        return _Interpreter()

    def _tvm(self) -> Backend:
        if self.device == "cuda":
            return import_module("graphopt.backends.cuda.compiler").CudaBackend(self.architecture or None)
        return import_module("graphopt.backends.cpu.compiler").CpuBackend()

    def _onnx(self) -> Backend:
        return import_module("graphopt.backends.onnx.backend").OnnxBackend(self.device, bool(self.architecture))


def _leans_on_general_kernel(graph: Graph, context: Context) -> bool:
    sizes = sizes_of(graph, context.example)
    work = multiplications(graph, sizes)
    general = sum(count for node, count in work.items() if node.op == "matmul" or _has_computed_weight(node))
    grouped = (node for node in graph.find("mul") if any(map(_is_grouped, node.operands)))
    return general + sum(compute(product(node.shape), sizes) for node in grouped) > _GENERAL_SHARE * sum(work.values())


def _has_computed_weight(node: Node) -> bool:
    return node.op == "linear" and node.args[1].op not in ("constant", "dequantize_weight")


def _is_grouped(node: Node) -> bool:
    """Whether it is what a grouped convolution reads. A depthwise one along tokens runs on whole vectors."""
    if is_op(node, "reshape", "permute"):
        return _is_grouped(node.args[0])
    return node.op == "windows" and len(node.attrs["kernel"]) > 1
