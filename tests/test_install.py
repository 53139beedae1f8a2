"""The wheel, and the examples that the docs show."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_the_wheel_compiles_a_model_outside_the_checkout_with_no_c_compiler(tmp_path):
    shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "fast"))
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", tmp_path / "source"]
    subprocess.run(install, check=True, capture_output=True)
    code = """if True:
        import graphopt, graphopt.passes, graphopt.backends.cpu, importlib.resources, torch
        assert all("/site/" in module.__file__ for module in (graphopt, graphopt.passes, graphopt.backends.cpu))
        assert (importlib.resources.files("graphopt.cli") / "texts.txt").is_file()
        assert (importlib.resources.files("graphopt.comparing") / "templates" / "page.css").is_file()
        model, x = torch.nn.Linear(40, 20), torch.randn(9, 40)
        graphopt.optimize(model, [x]).save("model")
        print(torch.allclose(graphopt.load("model")(x), model(x), atol=0.05))
    """
    bare = os.environ | {"PATH": "", "PYTHONPATH": str(tmp_path / "site"), "GRAPHOPT_CACHE": str(tmp_path / "cache")}
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=bare, capture_output=True, text=True)
    assert result.stdout.strip() == "True", result.stderr


def test_the_python_example(tmp_path):
    command = [sys.executable, ROOT / "examples" / "classify.py"]
    printed = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    assert printed.split()[-2:] == ["POSITIVE", "NEGATIVE"]
