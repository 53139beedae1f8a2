import subprocess
import sys
import textwrap

import onnxruntime
import torch
from torch import nn


class Function(nn.Module):
    def __init__(self, function, **modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleDict(modules)

    def forward(self, *args):
        return self.function(*args, **self.parts)


def tensors_of(output):
    if isinstance(output, torch.Tensor):
        return [output]
    parts = output.values() if isinstance(output, dict) else output if isinstance(output, tuple | list) else ()
    return [tensor for part in parts for tensor in tensors_of(part)]


def answer(model, *args, **kwargs):
    """The original's tensors. PyTorch's fused encoder is kept out by leaving gradients on."""
    return [tensor.detach() for tensor in tensors_of(model(*args, **kwargs))]


def real_part(tensor, inputs):
    mask = inputs.get("attention_mask")
    return tensor[mask.bool()] if mask is not None and tensor.shape[:2] == mask.shape else tensor


def assert_matches(fast, model, inputs, tolerance=1e-4):
    found, wanted = tensors_of(fast(**inputs)), answer(model, **inputs)
    assert len(found) == len(wanted)
    for new, old in zip(found, wanted):
        torch.testing.assert_close(real_part(new, inputs), real_part(old, inputs), atol=tolerance, rtol=tolerance)


def from_file(path, provider="cpu"):
    """An ONNX file in stock ONNX Runtime, as a function of tensors."""
    options = onnxruntime.SessionOptions()
    if provider == "tensorrt":  # which sums exactly, where an x86 without VNNI would saturate
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [entry.name for entry in session.get_inputs()]

    def call(*args, **kwargs):
        inputs = {name: x.numpy() for name, x in (dict(zip(names, args)) | kwargs).items()}
        return [torch.from_numpy(result) for result in session.run(None, inputs)]

    return call


def python(code, *args, folder=None):
    """Runs code in a process of its own, and gives what it printed."""
    command = [sys.executable, "-P", "-c", textwrap.dedent(code), *map(str, args)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=folder, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def write(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path
