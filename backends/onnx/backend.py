"""ONNX Runtime as a back end."""

import onnx_ir as ir

from graphopt.backends.base import Backend, Job
from graphopt.backends.onnx.form import Form
from graphopt.backends.onnx.prepare import for_cuda, halves, integer_linears, opened
from graphopt.backends.onnx.translate import translate
from graphopt.ir import Graph
from graphopt.runtime.onnx import CPU, CUDA, MAIN, OnnxRunner, Program, is_available
from graphopt.runtime.runner import Runner


class OnnxBackend(Backend):
    cache_bits = (32,)

    def __init__(self, device: str, builds_without_gpu: bool = False) -> None:
        self.device, self._is_absent = device, builds_without_gpu and not is_available(CUDA)

    def build(self, job: Job) -> Runner:
        runner = self._runner(job, CUDA if self.device == "cuda" else CPU)
        if not self._is_absent:
            runner.session()
        return runner

    def stand_in(self, job: Job) -> Runner | None:
        return self._runner(job, CPU) if self._is_absent else None

    def notes(self, job: Job) -> list[str]:
        notes = {
            "ONNX Runtime has no fast int8 product on CUDA, so int8 layers compute in float16": (
                self.device == "cuda" and integer_linears(job.graph)
            ),
            "quality was measured on the CPU provider, which does not round as a GPU does": self._is_absent,
        }
        return [note for note, applies in notes.items() if applies]

    def _runner(self, job: Job, provider: str) -> OnnxRunner:
        parts = {name: self._program(graph, job) for name, graph in job.parts.items()}
        return OnnxRunner({MAIN: self._program(job.graph, job), **parts}, job.constants.arrays(), provider, job.threads)

    def _program(self, whole: Graph, job: Job) -> Program:
        graph, form = opened(whole), Form(self.device)
        if self.device == "cuda" and not job.is_exact:
            graph = for_cuda(graph)
            form = Form("cuda", halves=halves(graph, job.samples) if whole is job.graph else frozenset())
        model, large = translate(graph, [f"result {number}" for number in range(len(graph.outputs))], form)
        external = [_leave_out(model.graph.initializers[name], job.constants.name(x)) for name, x in large.items()]
        return Program(ir.to_proto(model).SerializeToString(), external)


def _leave_out(value: ir.Value, name: str) -> str:
    """The runner hands this weight to the session, so that a folder holds it once."""
    assert value.dtype and value.shape
    value.name = name
    value.const_value = ir.ExternalTensor(name, None, None, value.dtype, shape=value.shape, name=name)
    return name
