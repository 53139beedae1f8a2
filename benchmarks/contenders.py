"""Each contender, set up as its own documentation recommends. A peer reuses what it built in `folder`."""

import copy
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer
from transformers.modeling_outputs import BaseModelOutputWithPooling
from workloads import Batch, Workload

Runner = Callable[[Batch], np.ndarray]


def tensors(batch: Batch) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(value) for name, value in batch.items()}


def call(work: Workload, model: Any, batch: dict[str, Any]) -> Any:
    return model.generate(**batch, **work.generation) if work.generation else model(**batch)


def example(work: Workload) -> dict[str, torch.Tensor]:
    """Two short rows, one padded, so that tracing specialises on neither size nor mask."""
    first = tensors(work.samples[0]).items()
    batch = {
        name: torch.cat([x[:1] if x.is_floating_point() else x[:1, : 5 if "decoder" in name else 7]] * 2)
        for name, x in first
    }
    if "attention_mask" in batch:
        batch["attention_mask"][0], batch["attention_mask"][1, 5:] = 1, 0
    return batch


def pytorch(work: Workload, folder: Path, threads: int, dtype: torch.dtype, compiled: bool = False) -> Runner:
    model = copy.deepcopy(work.model).to(dtype)  # a scoring head may share its weights
    if compiled:
        model = torch.compile(model, dynamic=True, options={"freezing": True, "cpp_wrapper": True})

    @torch.no_grad()
    def run(batch: Batch) -> np.ndarray:
        output = call(work, model, tensors(batch))
        return (output.float() if output.is_floating_point() else output).numpy()

    return run


def standard_export(work: Workload, path: Path) -> None:
    batch = example(work)
    lengths = {name: {1: "targets" if "decoder" in name else "sequence"} for name, x in batch.items() if x.ndim == 2}
    shapes = {name: {0: "batch", **lengths.get(name, {})} for name in batch}
    try:
        torch.onnx.export(work.model, (), path, kwargs=batch, dynamic_shapes=shapes, external_data=False, verbose=False)
    except torch.onnx.OnnxExporterError:  # as on T5; the older exporter takes it
        torch.onnx.export(
            work.model, (), path, kwargs=batch, input_names=list(batch), dynamic_axes=shapes, dynamo=False
        )


def onnxruntime(work: Workload, folder: Path, threads: int, int8: bool) -> Runner:
    from onnxruntime.quantization import QuantType, quantize_dynamic
    from onnxruntime.transformers.optimizer import MODEL_TYPES, optimize_model

    path = folder / "model.onnx"
    if not path.exists():
        standard_export(work, raw := folder / "raw.onnx")
        config = getattr(getattr(work.model, "model", None), "config", None)
        kind = {"llama": "gpt2", "whisper": "bart"}.get(kind := getattr(config, "model_type", ""), kind)
        sizes = (config.num_attention_heads, config.hidden_size) if config else ()
        try:
            optimize_model(str(raw), kind if kind in MODEL_TYPES else "bert", *sizes, opt_level=0).save_model_to_file(
                str(raw)
            )
        except Exception as error:  # as on ModernBERT; the session's own fusions still apply
            print(f"ONNX Runtime's transformer optimiser failed, and is skipped: {error!r}", file=sys.stderr)
        if int8:
            options = {"op_types_to_quantize": None, "extra_options": {"DefaultTensorType": 1}}
            if any(x.dtype == "float32" for x in work.samples[0].values()):  # its dynamic convolutions are slow
                options["op_types_to_quantize"] = ["MatMul", "Gemm", "Attention", "Gather"]
            quantize_dynamic(raw, raw, per_channel=True, weight_type=QuantType.QInt8, **options)
        raw.rename(path)
    return onnx_runner(path, threads)


def onnxruntime_static(work: Workload, folder: Path, threads: int) -> Runner:
    from onnxruntime.quantization import QuantType, quant_pre_process, quantize_static

    path = folder / "model.onnx"
    if not path.exists():
        standard_export(work, raw := folder / "raw.onnx")
        quant_pre_process(raw, raw, skip_symbolic_shape=True)
        reader = SimpleNamespace(get_next=partial(next, iter(work.samples), None))
        quantize_static(raw, path, reader, per_channel=True, activation_type=QuantType.QUInt8)
        raw.unlink()
    return onnx_runner(path, threads)


def onnx_runner(path: Path, threads: int) -> Runner:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [entry.name for entry in session.get_inputs()]
    return lambda batch: session.run(None, {name: batch[name] for name in names})[0]


def openvino(work: Workload, folder: Path, threads: int, int8: bool) -> Runner:
    import nncf
    import openvino as ov

    path = folder / "model.xml"
    if not path.exists():
        model = ov.convert_model(work.model, example_input=example(work))
        if int8:
            rows = [
                {name: x[:1] if x.dtype == "float32" else x[:1, :512] for name, x in batch.items()}
                for batch in work.samples[:128]
            ]
            model = nncf.quantize(
                model, nncf.Dataset(rows), model_type=nncf.ModelType.TRANSFORMER, subset_size=len(rows)
            )
        ov.save_model(model, path, compress_to_fp16=False)
    settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    request = ov.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda batch: request.infer(batch)[0]


def openvino_split(work: Workload, folder: Path, threads: int) -> Runner:
    """OpenVINO int8 behind a hand-written wrapper that sorts a batch by length and runs it in four trimmed parts."""
    run = openvino(work, folder, threads, int8=True)

    def split(batch: Batch) -> np.ndarray:
        lengths = batch["attention_mask"].sum(1)
        order = np.argsort(lengths)
        parts = [rows for rows in np.array_split(order, 4) if len(rows)]
        outputs = [run({name: value[rows, : lengths[rows].max()] for name, value in batch.items()}) for rows in parts]
        return np.concatenate(outputs)[np.argsort(order)]

    return split


def ctranslate2(work: Workload, folder: Path, threads: int, precision: str) -> Runner:
    import ctranslate2

    path = folder / "model"
    if not path.exists():
        ctranslate2.converters.TransformersConverter(work.checkpoint).convert(str(path), quantization=precision)
    if work.generation:
        return ct2_translator(work, ctranslate2.Translator(str(path), intra_threads=threads, compute_type=precision))
    return ct2_encoder(work, ctranslate2.Encoder(str(path), intra_threads=threads, compute_type=precision))


def ct2_encoder(work: Workload, encoder: Any) -> Runner:
    """CTranslate2 runs the encoder, which skips padding; the small task head stays in PyTorch."""

    def forward(input_ids: torch.Tensor, attention_mask: torch.Tensor, token_type_ids: Any = None, **_: Any) -> Any:
        lengths = attention_mask.sum(1).tolist()
        trimmed = lambda rows: [row[:length] for row, length in zip(rows.tolist(), lengths)]  # noqa: E731
        typed = token_type_ids is not None and hasattr(work.model.model.config, "type_vocab_size")
        result = encoder.forward_batch(trimmed(input_ids), token_type_ids=trimmed(token_type_ids) if typed else None)
        parts = [part and torch.from_numpy(np.array(part)) for part in (result.last_hidden_state, result.pooler_output)]
        return BaseModelOutputWithPooling(*parts)

    work.model.model.base_model.forward = forward
    torch.set_num_threads(1)  # so that PyTorch's idle threads do not spin against CTranslate2's
    return torch.no_grad()(lambda batch: work.model(**tensors(batch)).numpy())


def ct2_translator(work: Workload, translator: Any) -> Runner:
    tokenizer, options = AutoTokenizer.from_pretrained(work.checkpoint), work.generation

    def run(batch: Batch) -> np.ndarray:
        rows = [
            tokenizer.convert_ids_to_tokens(ids[mask == 1])
            for ids, mask in zip(batch["input_ids"], batch["attention_mask"])
        ]
        results = translator.translate_batch(
            rows, beam_size=options["num_beams"], max_decoding_length=options["max_new_tokens"]
        )
        ids = [torch.tensor(tokenizer.convert_tokens_to_ids(result.hypotheses[0])) for result in results]
        return torch.nn.utils.rnn.pad_sequence(ids, batch_first=True, padding_value=tokenizer.pad_token_id).numpy()

    return run


def graphopt(work: Workload, folder: Path, threads: int, **options: Any) -> Runner:
    import graphopt

    build = graphopt.search if "time_limit" in options else graphopt.optimize
    build(work.model, [tensors(batch) for batch in work.samples], **options).save(folder / "model")
    return partial(call, work, graphopt.load(folder / "model", threads=threads))


def graphopt_lossy(work: Workload, folder: Path, threads: int, name: str) -> Runner:
    """May lose 2% of the task's score."""

    @torch.no_grad()
    def metric(model: Any) -> float:
        return work.validation.score([call(work, model, tensors(batch)).numpy() for batch in work.validation.batches])

    passes = {"time_limit": 1200} if name == "search" else {"passes": [name, "int8"]}
    return graphopt(work, folder, threads, **passes, max_drop=0.02, metric=work.validation and metric)


def graphopt_onnx(work: Workload, folder: Path, threads: int) -> Runner:
    import graphopt

    graphopt.optimize(work.model, [tensors(batch) for batch in work.samples]).export_onnx(folder / "model.onnx")
    return onnx_runner(folder / "model.onnx", threads)


REFERENCE = "torch-fp32"
PEERS: dict[str, Callable[[Workload, Path, int], Runner]] = {
    REFERENCE: partial(pytorch, dtype=torch.float32),
    "torch-bf16": partial(pytorch, dtype=torch.bfloat16),
    "inductor-bf16": partial(pytorch, dtype=torch.bfloat16, compiled=True),
    "ort-fp32": partial(onnxruntime, int8=False),
    "ort-int8": partial(onnxruntime, int8=True),
    "ort-static": onnxruntime_static,
    "openvino": partial(openvino, int8=False),
    "openvino-int8": partial(openvino, int8=True),
    "openvino-split": openvino_split,
    "ct2-fp32": partial(ctranslate2, precision="float32"),
    "ct2-int8": partial(ctranslate2, precision="int8"),
}
OURS: dict[str, Callable[[Workload, Path, int], Runner]] = {
    "graphopt": partial(graphopt, passes=None),
    "graphopt-8-bits": partial(graphopt, passes=["int8:bits=8"]),
    "graphopt-bigbird": partial(graphopt_lossy, name="bigbird"),
    "graphopt-experts": partial(graphopt_lossy, name="experts"),
    "graphopt-search": partial(graphopt_lossy, name="search"),
    "graphopt-onnx": graphopt_onnx,
    "graphopt-exact": partial(graphopt, passes=[]),
}
