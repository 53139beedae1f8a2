"""The commands, on a tiny model."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers as hf
from helpers import from_file, python, write
from models import TINY, make, tokens
from PIL import Image
from safetensors.torch import save_file

import graphopt
from graphopt.cli.main import main

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "a", "film", "is", "good", "bad", "not", "very", ",", "."]
TEXTS = ["the film is good .", "a very , very bad film", "not good", "bad"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoint")
    torch.manual_seed(0)
    config = hf.BertConfig(
        **TINY, intermediate_size=80, max_position_embeddings=40, initializer_range=0.2, id2label={0: "no", 1: "yes"}
    )
    hf.BertForSequenceClassification(config).save_pretrained(path)
    hf.BertTokenizer({word: number for number, word in enumerate(WORDS)}, model_max_length=40).save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def fast(checkpoint, tmp_path_factory):
    path = tmp_path_factory.mktemp("fast")
    assert main(["optimize", str(checkpoint), "--passes", "none", "-o", str(path)]) == 0
    return path


@pytest.fixture
def cli(capfd):
    def call(*arguments, status=0):
        capfd.readouterr()
        assert main(list(map(str, arguments))) == status
        return capfd.readouterr()

    return call


def results(printed):
    return [json.loads(line) for line in printed.out.splitlines()]


def test_export_takes_a_model_or_a_folder(cli, checkpoint, fast, tmp_path):
    model, path = hf.AutoModelForSequenceClassification.from_pretrained(checkpoint), tmp_path / "new" / "model.onnx"
    batch = hf.AutoTokenizer.from_pretrained(checkpoint)(TEXTS, padding=True, return_tensors="pt")
    data = write(tmp_path / "rows.txt", "\n".join(TEXTS * 5))
    for arguments, against, tolerance in [
        ([fast], "the saved model", 1e-4),
        ([checkpoint, "--data", data, "--standard-ops"], "the original", 0.3),
        ([checkpoint, "--provider", "cuda", "--backend", "onnxruntime"], "the original", 0.02),
    ]:
        assert f"against {against}" in cli("export", *arguments, "-o", path).out
        torch.testing.assert_close(from_file(path)(**batch)[0], model(**batch).logits, atol=tolerance, rtol=0)
    assert "--passes" in cli("export", fast, "--passes", "int8", "-o", path, status=1).err
    assert "is a folder" in cli("export", fast, "-o", tmp_path, status=1).err


def test_a_model_that_is_extended_learns_from_whole_rows_and_its_recipe_builds_it_again(cli, checkpoint, tmp_path):
    data = write(tmp_path / "rows.txt", "\n".join(" ".join([text] * 45) for text in TEXTS[1:] * 16))
    command = "optimize", checkpoint, "--data", data, "--max-drop", "none", "-o", tmp_path / "long"
    extending = graphopt.BigBird(
        positions=280,
        block=8,
        steps=1,
        layers={"bert.encoder.layer.0.attention.self": [1] * TINY["num_attention_heads"]},
    )
    assert "to 272" in cli(*command, "--recipe", write(tmp_path / "first.json", json.dumps([extending.to_json()]))).out
    assert len(results(cli("run", tmp_path / "long", "--data", data))) == 48
    comparing = "compare", tmp_path / "long", tmp_path / "long", "--data", data, "--rows", 48, "--seconds", 0.01
    assert "of length 272" in cli(*comparing, "--batch-sizes", 48).out
    assert "differs" not in cli(*command, "--recipe", tmp_path / "long").err


def test_an_encoder_decoder_scores_each_rows_target(cli, checkpoint, tmp_path):
    config = hf.T5Config(**TINY, num_decoder_layers=2, d_kv=10, d_ff=80, decoder_start_token_id=4)
    model = hf.T5ForConditionalGeneration(config).eval()
    tokenizer = hf.DistilBertTokenizer({word: number for number, word in enumerate(WORDS)})
    for part in model, tokenizer:
        part.save_pretrained(tmp_path / "t5")
    data = write(tmp_path / "rows.csv", 'text,Target\nnot good,bad\nbad,"a very , very bad film"')
    cli("optimize", tmp_path / "t5", "--passes", "none", "--backend", "onnxruntime", "-o", tmp_path / "fast")
    first = results(cli("run", tmp_path / "fast", "--data", data, "--logits"))[0]
    ids, labels = (tokenizer(text, return_tensors="pt").input_ids for text in ("not good", "bad"))
    torch.testing.assert_close(torch.tensor(first["logits"]), model(ids, labels=labels).logits[0], atol=1e-4, rtol=1e-4)
    written = results(cli("run", tmp_path / "fast", "--data", data, "--num-beams", 2, "--max-new-tokens", 6))[0]
    wanted = model.generate(ids, num_beams=2, max_new_tokens=6)[0, 1:]
    assert written["text"] == tokenizer.backend_tokenizer.decode(wanted.tolist())


def test_sentence_transformers_pooling_and_dense_layers(cli, checkpoint, tmp_path):
    folder, dense = shutil.copytree(checkpoint, tmp_path / "encoder"), torch.nn.Linear(3 * 48, 10)
    parts = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3_Normalize": "Normalize"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in parts.items()]
    pooling = {f"pooling_mode_{name}": True for name in ("lasttoken", "cls_token", "weightedmean_tokens")}
    shape = {"in_features": 144, "out_features": 10, "activation_function": "torch.nn.modules.activation.Tanh"}
    for name, content in ("modules.json", modules), ("1_Pooling/config.json", pooling), ("2_Dense/config.json", shape):
        (folder / name).parent.mkdir(exist_ok=True)
        write(folder / name, json.dumps(content))
    save_file({f"linear.{name}": x for name, x in dense.state_dict().items()}, folder / "2_Dense" / "model.safetensors")
    cli("optimize", folder, "--passes", "none", "-o", tmp_path / "fast")
    assert graphopt.load(tmp_path / "fast").report.layers["packed attention"] == [2, 2]
    found = results(cli("run", tmp_path / "fast", "--data", write(tmp_path / "rows.txt", "\n".join(TEXTS))))[2]
    states = hf.AutoModel.from_pretrained(folder)(
        **hf.AutoTokenizer.from_pretrained(folder)(TEXTS[2], return_tensors="pt")
    )[0][0]
    pooled = torch.cat([states[0], torch.arange(1.0, 5) @ states / 10, states[-1]])
    wanted = torch.nn.functional.normalize(dense(pooled).tanh(), dim=0)
    torch.testing.assert_close(torch.tensor(found["sentence_embedding"]), wanted, atol=1e-4, rtol=0)


def test_run_gives_the_originals_answers_in_order(cli, checkpoint, fast, tmp_path):
    pairs = [{"text": text, "text_pair": TEXTS[number - 1]} for number, text in enumerate(TEXTS)]
    data = write(tmp_path / "rows.jsonl", "\n".join(map(json.dumps, pairs * 3)))
    found = results(cli("run", fast, "--data", data, "--batch-size", 5))
    inputs = hf.AutoTokenizer.from_pretrained(fast)(
        TEXTS, [row["text_pair"] for row in pairs], padding=True, return_tensors="pt"
    )
    wanted = hf.AutoModelForSequenceClassification.from_pretrained(checkpoint)(**inputs).logits.repeat(3, 1)
    torch.testing.assert_close(torch.tensor([row["logits"] for row in found]), wanted, atol=1e-4, rtol=0)
    assert [row["label"] for row in found] == [["no", "yes"][choice] for choice in wanted.argmax(1)]
    assert [row["score"] for row in found] == pytest.approx(wanted.softmax(1).amax(1).tolist(), abs=1e-4)


def test_optimize_says_what_it_used_and_what_it_bought_and_its_recipe_builds_it_again(cli, checkpoint, tmp_path):
    printed = cli("optimize", checkpoint, "--passes", "int8:keep_float=*pooler*", "-o", tmp_path / "out")
    assert "model-written" in printed.err and "compiling" in printed.err
    assert all(f"\n{name} " in f"\n{printed.out}" for name in ("speed", "size", "quality", "left alone"))
    assert all(
        part in cli("inspect", tmp_path / "out", "--graph").out for part in ("length 1 to 40", "quality", "quantize(")
    )
    assert "fused attention 2 of 2" in cli("inspect", checkpoint).out
    printed = cli("optimize", checkpoint, "--recipe", tmp_path / "out" / "recipe.json", "-o", tmp_path / "again")
    assert "differs" not in printed.err and printed.err.count("compiling") == 1
    for name in "recipe.json", "weights.safetensors", "program.json":
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "again" / name).read_bytes()


def test_compare_scores_labels_and_sets_the_exit_status(cli, checkpoint, fast, tmp_path):
    lines = [f"{TEXTS[n % 4]} zebra;{['No', 1, 'TRUE'][n % 3]}" for n in range(240)]
    data, report, page = (
        write(tmp_path / "rows.csv", "\n".join(["Text;Label", *lines])),
        tmp_path / "a.json",
        tmp_path / "a.html",
    )
    options = "--data", data, "--batch-sizes", "60", "--seconds", 0.01, "--threads", 1, "--json", report, "--html", page
    printed = cli("compare", checkpoint, fast, *options, "--max-drop", 0.001)
    assert "accuracy over 240" in printed.err and "batch 60: 240 rows in 4 calls" in printed.out
    before, after = json.loads(report.read_text())["workloads"][0]["results"]
    assert before["score"] == after["score"] > 0 and after["outputs"]["logits"]["KL divergence"] < 1e-6
    assert "zebra" not in report.read_text() + page.read_text()
    assert "no difference" in cli("compare", report, report, "--min-speedup", 1).out
    assert "missed: new" in cli("compare", report, report, "--min-speedup", 1.01, status=3).err
    for arguments, message in [
        ((report, fast), "saved reports"),
        ((report, "--data", data), "not run again"),
        ((fast, fast, "--data", data, "--json", data), "is an input"),
        ((fast, fast, "--json", fast / "report.json"), "in a saved folder"),
        ((fast / "report.json",), "not a report"),
        ((fast, fast, "--lengths", 41), "takes 1 to 40"),
    ]:
        assert message in cli("compare", *arguments, status=1).err


def test_labels_hold_the_budget_on_accuracy(cli, checkpoint, tmp_path):
    lines = [f"{TEXTS[n % 4].replace(',', '')} {WORDS[5 + n % 7]},{['No', 1, 'yes', 0][n % 4]}" for n in range(300)]
    data = write(tmp_path / "rows.csv", "\n".join(["text,label", *lines]))
    assert "accuracy over 225" in cli("optimize", checkpoint, "--data", data, "-o", tmp_path / "out").err
    assert graphopt.load(tmp_path / "out").report.quality.metric[0] > 0
    write(data, "text,label\ngood,yes\nbad,maybe\n")
    assert (
        "line 3: the label is 'maybe'"
        in cli("optimize", checkpoint, "--data", data, "-o", tmp_path / "out", status=1).err
    )


def test_a_long_row_is_never_cut_unasked(cli, fast, tmp_path):
    data = write(tmp_path / "rows.txt", "good\n" + "bad " * 60)
    printed = cli("run", fast, "--data", data, "--batch-size", 1, status=1)
    assert "line 2: 62 tokens" in printed.err and len(results(printed)) == 1
    assert len(results(cli("run", fast, "--data", data, "--truncate"))) == 2


def test_an_exported_program_and_a_factory_run_on_tensors(cli, tmp_path):
    model, batch = make("hand-written")[0], tokens([7, 3, 11])
    sizes = {0: torch.export.Dim("rows"), 1: torch.export.Dim("width", max=80)}
    torch.export.save(
        torch.export.export(model, tuple(batch.values()), dynamic_shapes=(sizes, sizes)), tmp_path / "m.pt2"
    )
    write(tmp_path / "m.py", "from models import make\ndef build():\n    return make('hand-written')[0]\n")
    np.savez(data := tmp_path / "rows.npz", **(other := tokens([20, 5])))
    for source in ([tmp_path / "m.pt2"], [f"{tmp_path}/m.py:build", "--data", data]):
        cli("optimize", *source, "--passes", "none", "-o", tmp_path / "out")
        found = [row["output"] for row in results(cli("run", tmp_path / "out", "--data", data))]
        torch.testing.assert_close(torch.tensor(found), model(**other), atol=1e-4, rtol=1e-4)


def test_a_folder_of_images(cli, tmp_path):
    make("vit")[0].save_pretrained(tmp_path / "vit")
    write(tmp_path / "vit" / "preprocessor_config.json", '{"image_processor_type": "ViTImageProcessor", "size": 24}')
    (images := tmp_path / "images").mkdir()
    for number, name in enumerate(["b.PNG", "a.jpg", "c.png"]):
        Image.new("RGB" if number else "L", (30, 20 + number), 90 * number).save(images / name)
    cli("optimize", tmp_path / "vit", "--data", images, "-o", tmp_path / "out")
    found = results(cli("run", tmp_path / "out", "--data", images))
    assert [row["file"] for row in found] == ["a.jpg", "b.PNG", "c.png"] and found[0]["logits"] != found[1]["logits"]


def test_remote_code_is_not_run_unasked(cli, tmp_path):
    write(tmp_path / "config.json", json.dumps({"model_type": "custom", "auto_map": {"AutoConfig": "own.Config"}}))
    write(tmp_path / "own.py", f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "--trust-remote-code" in cli("optimize", tmp_path, "-o", tmp_path / "out", status=1).err
    assert not (tmp_path / "ran").exists()


def test_mistakes_get_one_line_and_lose_nothing(cli, checkpoint, fast, tmp_path):
    for arguments, message in [
        (("optimize", checkpoint, "-o", checkpoint), "will not replace"),
        (("optimize", tmp_path / "none.pt2", "-o", tmp_path / "out"), "cannot open"),
        (("optimize", tmp_path / "none", "-o", tmp_path / "out"), "no folder here"),
        (("optimize", checkpoint, "--passes", "int3", "-o", tmp_path / "out"), "no pass named"),
        (("optimize", checkpoint, "--passes", "experts", "-o", tmp_path / "out"), "needs --data"),
        (("optimize", checkpoint, "--recipe", fast / "report.json", "-o", tmp_path / "out"), "as a recipe"),
        (("run", fast, "--data", tmp_path / "none.txt"), "cannot read"),
        (("run", checkpoint, "--data", tmp_path / "none.txt"), "did not save it"),
    ]:
        assert message in cli(*arguments, status=1).err.splitlines()[-1]
    assert (checkpoint / "model.safetensors").exists() and not (tmp_path / "out").exists()


def test_run_needs_neither_torch_nor_transformers(fast, tmp_path):
    code = """
        import sys
        from graphopt.cli.main import main
        assert "numpy" not in sys.modules  # so that help is instant
        main(["run", *sys.argv[1:]])
        print(sorted(sys.modules.keys() & {"torch", "transformers", "tvm"}))
    """
    assert python(code, fast, "--data", write(tmp_path / "a.txt", "good")).endswith("}\n[]")
