"""`generate`, against Hugging Face's on tiny random models."""

import functools
import json
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf
from gpus import AMPERE, REAL, capability_of, needs_compilers, using
from helpers import python, write
from models import SPECIAL, TINY, VOCABULARY, tokens
from test_cli import TEXTS, WORDS, cli, results  # noqa: F401
from writers import T5, WRITERS, Convolving, prompts, writer

import graphopt
from graphopt import InputError, OptionError, UnsupportedError

greedy_in_onnx = runpy.run_path(Path(__file__).parent.parent / "examples" / "decode_onnx.py")["greedy"]
ENDS = {"eos_token_id": [20, 21, 22, 23]}  # so that rows end at different steps


def samples(inputs, count=4):
    return [inputs([7, 3, 11, 19], seed=seed) for seed in range(count)]


@functools.cache
def built(name, passes=(), **options):
    model, inputs = writer(name)
    return model, inputs, graphopt.optimize(model, samples(inputs), list(passes), None, **options)


def assert_same(fast, model, batch, **options):
    assert torch.equal(fast.generate(**batch, **options), model.generate(**batch, **options))


@pytest.mark.parametrize("name", WRITERS)
def test_greedy_and_beam_output_equal_hugging_faces_under_left_padding(name):
    model, inputs, fast = built(name)
    assert fast.report.views["decoding"]["cache_bits"] == 32 and not fast.report.notes
    batch, ends = prompts(inputs, [5, 12, 1, 8]), {} if name == "whisper" else ENDS
    assert_same(fast, model, batch, max_new_tokens=70, **ends)  # past the first width of the table of entries
    assert_same(fast, model, batch, max_new_tokens=20, num_beams=3, **ends)
    assert_same(fast, model, prompts(inputs, [6]))


@pytest.mark.parametrize("name", ["llama", "bart"])
@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.6, "min_new_tokens": 9},
        {"no_repeat_ngram_size": 2, "min_length": 17, "suppress_tokens": [*range(30, 60)]},
        {"bad_words_ids": [[n] for n in range(3, 50)] + [[n, m] for n in range(50, 97) for m in range(50, 97, 2)]},
        {"num_beams": 4, "num_return_sequences": 3, "length_penalty": 2.0, "no_repeat_ngram_size": 3},
        {"num_beams": 3, "early_stopping": True, "forced_bos_token_id": 7, "forced_eos_token_id": 21},
        {"num_beams": 2, "early_stopping": "never", "begin_suppress_tokens": [*range(3, 80)], "pad_token_id": 4},
    ],
    ids=lambda options: "-".join(options),
)
def test_each_option_means_what_hugging_faces_does(name, options):
    model, inputs, fast = built(name)
    assert_same(fast, model, prompts(inputs, [5, 12, 2]), max_length=30, **ENDS, **options)


def test_prompts_come_in_many_forms():
    model, inputs, fast = built("gpt2")
    left = tokens([4, 9], "left")
    right = {name: torch.stack([x[0].roll(-5), x[1]]) for name, x in left.items()}
    wanted = model.generate(**left, max_new_tokens=6)
    assert torch.equal(fast.generate(**right, max_new_tokens=6)[:, 9:], wanted[:, 9:])
    assert torch.equal(fast.generate(left["input_ids"], max_new_tokens=6), wanted)  # the mask follows the padding id
    as_lists = fast.generate(inputs=left["input_ids"].tolist(), generation_config=hf.GenerationConfig(max_new_tokens=6))
    assert isinstance(as_lists, np.ndarray) and as_lists.tolist() == wanted.tolist()
    model, inputs, fast = built("t5")
    assert_same(fast, model, prompts(inputs, [5, 8], "right") | {"decoder_input_ids": torch.tensor([[9, 4], [6, 7]])})


@pytest.mark.parametrize("options", [{"language": "german"}, {"task": "translate"}, {"language": ["fr", "en"]}])
def test_a_speech_model_is_told_its_language_and_task(options):
    model, inputs, fast = built("whisper")
    assert_same(fast, model, prompts(inputs, [3, 3]), max_new_tokens=12, **options)


def test_sampling_repeats_with_a_seed_and_follows_the_cut_distribution():
    model, _, fast = built("gpt2")
    batch, options = tokens([6]), {"do_sample": True, "temperature": 2.0, "top_k": 9, "top_p": 0.8, "min_p": 0.05}
    draw = functools.partial(fast.generate, **batch, **options, max_new_tokens=3, num_return_sequences=1000)
    first = draw(seed=1)
    assert torch.equal(first, draw(seed=1)) and not torch.equal(first, draw(seed=2))
    again = [(torch.manual_seed(3), draw())[1] for _ in range(2)]
    assert torch.equal(*again)
    scores = model.generate(
        **batch, **options, max_new_tokens=1, output_scores=True, return_dict_in_generate=True
    ).scores
    wanted, found = scores[0][0].softmax(0), first[:, 6].bincount(minlength=VOCABULARY) / 1000
    assert (wanted > 0).sum() > 2 and torch.equal(wanted > 0, found > 0) and (wanted - found).abs().max() < 0.05


def test_a_streamer_is_told_the_prompt_and_each_step():
    _, inputs, fast = built("llama")
    told = []
    streamer = SimpleNamespace(put=told.append, end=lambda: told.append("end"))
    written = fast.generate(**prompts(inputs, [5, 12, 1]), max_new_tokens=30, streamer=streamer, **ENDS)
    assert told.pop() == "end" and torch.equal(torch.column_stack(told), written)


def test_finished_rows_leave_the_batch_and_grouped_heads_are_cached_once(monkeypatch):
    _, inputs, fast = built("llama")
    bind, rows = fast.runner.bind, []
    monkeypatch.setattr(fast.runner, "bind", lambda *args: rows.append(args[2].get("rows")) or bind(*args))
    fast.generate(**prompts(inputs, [5, 12, 1, 8]), max_new_tokens=60, **ENDS)
    assert rows[1] > rows[-1] and fast.report.views["decoding"]["entry_bytes"] == [2 * 2 * 2 * 12 * 4, 0]


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_an_int8_cache_is_close_and_the_same_for_a_row_in_any_company(name, tmp_path):
    _, inputs, fast = built(name, ("int8",))
    view, batch = fast.report.views["decoding"], prompts(inputs, [5, 12, 1, 8], "right")
    assert view["cache_bits"] == 8 and 0 < view["stepped"] < 2 * view["forward"] + 1e-3
    fast.save(tmp_path)
    together = graphopt.load(tmp_path, threads=3).generate(**batch, max_new_tokens=40, min_new_tokens=40)

    def alone(row):
        return fast.generate(
            **{name: x[row : row + 1] for name, x in batch.items()}, max_new_tokens=40, min_new_tokens=40
        )

    with ThreadPoolExecutor(4) as pool:
        assert torch.equal(torch.cat([*pool.map(alone, range(4))]), together)
    code = "import sys, graphopt; print(graphopt.load(sys.argv[1]).generate([[5, 6]]).ndim, 'torch' in sys.modules)"
    assert python(code, tmp_path) == "2 False"


def test_a_cache_that_costs_too_much_stays_in_float():
    model, inputs = writer("gpt2")
    with torch.no_grad():
        model.transformer.h[0].attn.c_attn.bias[48:96:12] += 300  # it moves all of a query's scores alike
    fast = graphopt.optimize(model, samples(inputs), [graphopt.Int8(keep_float="*.attn")], max_drop=0.05)
    assert fast.report.views["decoding"]["cache_bits"] == 32 and fast.report.layers["int8 linear"][0] > 0


def test_experts_and_sparse_attention_decode_with_a_cache():
    model, _ = writer("llama")
    calls = [tokens([120, 70], seed=seed) for seed in range(24)]
    passes = ["experts:keep=0.5:count=2", "bigbird:block=8:extra=1:choice=content"]
    fast = graphopt.optimize(model, calls, passes, max_drop=None)
    assert fast.graph.find("dispatch") and "pattern" in fast.graph.find("attention")[0].attrs and not fast.report.notes
    short, long = tokens([40], seed=99), tokens([150], seed=99)
    stepped = np.stack([*fast.decoder.forced({name: x.numpy() for name, x in short.items()})], 1)
    torch.testing.assert_close(torch.from_numpy(stepped), fast(**short).logits, atol=1e-3, rtol=0)
    assert fast.generate(**long, max_new_tokens=3)[0, 150] == fast(**long).logits[0, -1].argmax()


def test_a_model_that_mixes_tokens_otherwise_recomputes_and_says_so():
    torch.manual_seed(0)
    model, ids = Convolving(), tokens([4, 4])["input_ids"]
    fast = graphopt.optimize(model, [tokens([9, 9], seed=seed)["input_ids"] for seed in range(3)], [], backend="tvm")
    written = fast.generate(ids, max_new_tokens=7)
    assert torch.equal(written[:, 4:], model(written).argmax(2)[:, 3:-1])
    assert any("whole forward pass" in note for note in fast.report.notes)


def test_positions_that_depend_on_earlier_ids_are_not_cached():
    torch.manual_seed(0)
    model = hf.RobertaForCausalLM(hf.RobertaConfig(**TINY, intermediate_size=80, is_decoder=True)).eval()
    fast = graphopt.optimize(model, samples(tokens), [])
    assert any("whole forward pass" in note for note in fast.report.notes)
    written = fast.generate(**tokens([6]), max_new_tokens=5, min_new_tokens=5)
    assert torch.equal(written[:, 6:], model(written).logits.argmax(2)[:, 5:-1])


def test_a_model_that_sees_later_tokens_does_not_generate(compiled):
    with pytest.raises(UnsupportedError, match="does not generate"):
        compiled("roberta")[2].generate(**tokens([4]))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"typical_p": 0.5}, OptionError, "typical_p"),
        ({"generation_config": {"stop_strings": ["x"]}}, OptionError, "stop_strings=None"),
        ({"max_new_token": 3}, InputError, "max_new_token"),
        ({"max_new_tokens": 0}, OptionError, "max_new_tokens"),
        ({"max_new_tokens": 160}, InputError, "157 or fewer"),
        ({"max_length": 3}, InputError, "max_new_tokens"),
        ({"num_beams": 2, "do_sample": True}, OptionError, "do_sample"),
        ({"num_beams": 2, "streamer": object()}, OptionError, "streamer"),
        ({"do_sample": True, "temperature": 0}, OptionError, "temperature"),
        ({"forced_eos_token_id": 97}, OptionError, "forced_eos_token_id"),
        ({"language": "en"}, OptionError, "speech"),
        ({"attention_mask": [[0, 0, 0, 0]]}, InputError, "row 0"),
        ({"attention_mask": [[1, 1]]}, InputError, "shape"),
        ({"input_ids": [[5, 5, 5, 97]]}, InputError, "holds 97"),
    ],
)
def test_bad_options_are_refused_by_name(options, error, message):
    with pytest.raises(error, match=message):
        built("gpt2")[2].generate(**tokens([4]) | options)


@pytest.mark.parametrize("name", ["windowed-experts", "t5"])
def test_onnx_runtime_as_the_back_end_generates(name, tmp_path):
    model, inputs, fast = built(name, backend="onnxruntime")
    fast.save(tmp_path)
    assert "decoding" in fast.report.views
    assert_same(graphopt.load(tmp_path), model, prompts(inputs, [5, 12, 1]), max_new_tokens=25, num_beams=2, **ENDS)


@pytest.mark.parametrize("name", ["gpt2", "windowed-experts", "t5", "whisper"])
def test_files_with_past_keys_decode_in_stock_onnx_runtime(name, tmp_path):
    model, inputs, fast = built(name)
    fast.export_onnx(tmp_path, with_past=True)
    batch, start = prompts(inputs, [5, 12, 1]), model.generation_config.decoder_start_token_id
    found = greedy_in_onnx(tmp_path, {name: x.numpy() for name, x in batch.items()}, 25, start)
    plain = hf.GenerationMixin.generate  # without a speech model's instructions
    options = {"eos_token_id": 999, "suppress_tokens": None, "begin_suppress_tokens": None}
    assert found.tolist() == plain(model, **batch, max_new_tokens=25, **options)[:, -25:].tolist()


@pytest.mark.parametrize("provider", ["cpu", "cuda"])
def test_int8_files_with_past_keys_have_optimums_names(provider, tmp_path):
    import onnx

    built("t5", ("int8",))[2].export_onnx(tmp_path, provider, with_past=True)
    graphs = {path.name: onnx.load(path).graph for path in tmp_path.iterdir()}
    assert set(graphs) == {"encoder_model.onnx", "decoder_model.onnx", "decoder_with_past_model.onnx"}
    step = graphs["decoder_with_past_model.onnx"]
    assert {"input_ids", "encoder_attention_mask", "past_key_values.1.encoder.value"} < {x.name for x in step.input}
    assert [x.name for x in step.output][:3] == ["logits", "present.0.decoder.key", "present.0.decoder.value"]


@needs_compilers
@pytest.mark.parametrize("gpu", [AMPERE, REAL])
def test_a_gpu_decodes_with_its_cache_on_the_device(gpu, tmp_path):
    torch.manual_seed(0)
    config = hf.T5Config(**T5 | {"num_hidden_layers": 1, "num_decoder_layers": 1})
    model, inputs = hf.T5ForConditionalGeneration(config).eval(), WRITERS["t5"][1]
    fast = graphopt.optimize(model, samples(inputs), max_drop=None, target=f"cuda:sm_{capability_of(gpu)}")
    fast.save(tmp_path)
    batch = inputs([70, 9], seed=5)
    batch["decoder_input_ids"] = batch["decoder_input_ids"][:, :4]
    with using(gpu):
        loaded = graphopt.load(tmp_path)
        found = np.stack([*loaded.decoder.forced({name: x.numpy() for name, x in batch.items()})], 1)
        assert loaded.generate(**prompts(inputs, [3, 5]), max_new_tokens=2, num_beams=2).shape == (2, 3)
    wanted = model(**batch).logits.detach().numpy()
    assert fast.report.views["decoding"]["cache_bits"] == 8
    assert np.linalg.norm(found - wanted) < 0.03 * np.linalg.norm(wanted)


def test_a_trained_simulation_compiles_to_the_same_results():
    model, inputs = writer("gpt2")
    calls = samples(inputs, 12)
    module = graphopt.trainable(model, calls, ["int8:ranges=fixed"])
    ranges, optimizer = module.layers.ranges.bounds.clone(), torch.optim.Adam(module.parameters(), 2e-3)
    metric = graphopt.perplexity(calls)
    before = metric(module.eval())
    for call in calls * 3:
        scores, real = module.train()(**call).logits[:, :-1], call["attention_mask"][:, 1:].bool()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(scores[real], call["input_ids"][:, 1:][real]).backward()
        optimizer.step()
    assert metric(module.eval()) > 2 * before and (module.layers.ranges.bounds != ranges).all()
    assert all(x.grad.any() for x in module.parameters())
    fast = graphopt.optimize(module, calls, metric=metric)
    assert abs(fast.report.quality.drop) < 0.01 and fast.report.quality.label_free_drop < 0.005
    assert fast.graph.find("quantize") and not fast.graph.find("minmax")
    assert fast.generate(**tokens([4]), max_new_tokens=3, min_new_tokens=3).shape == (1, 7)
    with pytest.raises(OptionError, match="trained with int8"):
        graphopt.optimize(module, calls, ["int8"])


def test_the_simulation_of_one_layer_has_the_compiled_layers_integers():
    torch.manual_seed(0)
    model, calls, x = torch.nn.Linear(70, 40), list(torch.randn(9, 30, 70)), 2 * torch.randn(50, 70)
    module = graphopt.trainable(model, calls, ["int8:ranges=fixed"])
    module(calls[0]).square().sum().backward()
    torch.optim.SGD(module.parameters(), 1e-3).step()
    errors = (graphopt.optimize(module, calls)(x) - module.eval()(x)).abs()
    assert errors.median() < 1e-5 and (module(x) - model(x)).abs().median() > 1e-2


def test_learnt_ranges_recover_what_a_rare_token_costs_fixed_ones():
    torch.manual_seed(0)
    model, calls = torch.nn.Linear(24, 40), list(torch.randn(700, 64, 24))
    calls[402][0] *= 40
    recipes = ([f"int8:smoothing=0:ranges={x}"] for x in ("fixed", "learnt:steps=20"))
    fixed, learnt = (graphopt.optimize(model, iter(calls), recipe, None) for recipe in recipes)
    x = torch.randn(99, 24)
    assert (learnt(x) - model(x)).norm() < 0.5 * (fixed(x) - model(x)).norm()


def test_a_budget_is_held_on_bleu_and_an_export_keeps_it(tmp_path):
    model, inputs = writer("t5")
    words = SimpleNamespace(decode=lambda ids, **_: " ".join(f"w{x}" for x in ids if x > 1))
    calls = [prompts(inputs, [5, 12, 7], seed=seed) for seed in range(2)]
    references = [words.decode(ids) for call in calls for ids in model.generate(**call, max_new_tokens=8).tolist()]
    metric = graphopt.bleu(words, calls, references, max_new_tokens=8)
    fast = graphopt.optimize(model, samples(inputs), [], metric=metric)
    assert fast.report.quality.metric == pytest.approx([100, 100])
    assert fast.export_onnx(tmp_path / "model.onnx").quality.metric == pytest.approx([100, 100])
    with pytest.raises(InputError, match="references"):
        graphopt.bleu(words, calls, references[1:])


def test_run_completes_a_file(cli, tmp_path):  # noqa: F811
    torch.manual_seed(0)
    config = hf.GPT2Config(**TINY | {"vocab_size": len(WORDS)}, **SPECIAL, n_positions=40, initializer_range=0.3)
    model = hf.GPT2LMHeadModel(config).eval()
    tokenizer = hf.DistilBertTokenizer({word: number for number, word in enumerate(WORDS)})
    for part in model, tokenizer:
        part.save_pretrained(tmp_path / "gpt")
    data, fast = write(tmp_path / "rows.txt", "\n".join(TEXTS * 3)), tmp_path / "fast"
    built = cli("optimize", tmp_path / "gpt", "--data", data, "--passes", "none", "--metric", "perplexity", "-o", fast)
    assert "of the metric" in built.out and "a cache in float32" in built.out
    rows = results(cli("run", fast, "--data", data, "--max-new-tokens", 9, "--generate", "repetition_penalty=1.5"))
    for text, row in zip(TEXTS, rows):
        ids = tokenizer(text, return_tensors="pt").input_ids
        written = model.generate(ids, max_new_tokens=9, repetition_penalty=1.5)[0]
        whole = tokenizer.backend_tokenizer.decode(written.tolist())
        assert whole.endswith(row["text"]) and row["ended"] == (written[-1] == 2)
    assert len(rows) == 12 and any(row["text"] for row in rows) and len(results(cli("run", fast, "--data", data))) == 12
    assert "logits" in json.loads(cli("run", fast, "--data", data, "--logits").out.splitlines()[0])
    assert "top_z" in cli("run", fast, "--data", data, "--generate", "top_z=1", status=1).err
    assert "200 rows" in cli("optimize", tmp_path / "gpt", "--data", data, "--metric", "bleu", "-o", fast, status=1).err
    cli("export", fast, "--with-past", "-o", tmp_path / "onnx")
    assert [path.name for path in (tmp_path / "onnx").iterdir()] == ["model.onnx"]
