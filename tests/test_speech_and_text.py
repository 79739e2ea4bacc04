"""The recipes for speech and text. Tiny random models check the bookkeeping, and pretrained ones the results."""

import ast
import json
import re
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers

import fe_slicing as fs
from tests.speech import RATE, STORY, matches, spoken, word_errors, words_of
from tests.support import close, same

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "speech-and-text.md").read_text()
RECIPES = dict(re.findall(r"^##+ (.*?)\n.*?^```py\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE))
WAV2VEC, FRAME_STREAM, WHISPER, WORD_STREAM, TAGGER, ENTITIES = RECIPES
TRUTH = words_of(STORY)
ESSAY = (ROOT / "tutorial" / "04_pretrained_models.py").read_text().split('"""')[1].split()


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def cook(*titles, names=None):
    names = {} if names is None else names
    for title in titles:
        exec(compile(RECIPES[title], title, "exec"), names)
    return names


def record(sound):
    soundfile.write("talk.wav", sound, RATE, "FLOAT")


@pytest.fixture(scope="module")
def story():
    """73 seconds of speech, and the spans of its words."""
    return spoken(STORY)


def test_every_block_is_tested():
    assert len(RECIPES) == PAGE.count("```py")


# wav2vec 2.0


@pytest.fixture
def tiny_wav2vec():
    """The real model's convolutions, with no attention and no normalising over time, so that tiles are exact."""
    folder = Path("facebook/wav2vec2-base-960h")  # A folder of that name is taken before the hub.
    Path("vocab.json").write_text(json.dumps({token: n for n, token in enumerate(["<pad>", "<unk>", "|", *"ABC"])}))
    extractor = transformers.Wav2Vec2FeatureExtractor(do_normalize=False)
    transformers.Wav2Vec2Processor(extractor, transformers.Wav2Vec2CTCTokenizer("vocab.json")).save_pretrained(folder)
    sizes = {"hidden_size": 16, "num_hidden_layers": 0, "conv_dim": (4,) * 7, "vocab_size": 6}
    torch.manual_seed(0)
    config = transformers.Wav2Vec2Config(feat_extract_norm="layer", initializer_range=0.5, **sizes)
    transformers.Wav2Vec2ForCTC(config).save_pretrained(folder)


# One frame; around one piece; a last tile with no frame, or just one; and each side of a frame's end.
@pytest.mark.parametrize(
    "length", [400, 383_999, 384_000, 384_320, 640_000, 640_079, 640_080, 640_399, 640_400, 960_001, 999_999]
)
def test_wav2vec_gives_the_frames_of_the_whole_call(tiny_wav2vec, length):
    record(np.random.default_rng(0).uniform(-1, 1, length))
    names = cook(WAV2VEC)
    assert len(names["logits"]) == (length - 400) // 320 + 1
    close(names["logits"], names["score"](names["sound"]).detach(), 1e-3)


@pytest.mark.parametrize("length", [400, 384_000, 640_079, 640_400, 999_999])
def test_wav2vec_stream_gives_the_frames_of_the_file(tiny_wav2vec, length):
    record(np.random.default_rng(0).uniform(-1, 1, length))
    names = cook(WAV2VEC, FRAME_STREAM)
    assert names["labels"] == names["logits"].argmax(-1).tolist()


@pytest.mark.models
@pytest.mark.timeout(900)
def test_wav2vec_transcribes_as_well_as_the_whole_call(story):
    record(story[0])
    names = cook(WAV2VEC)
    with torch.no_grad():
        whole = names["score"](names["sound"]).argmax(-1).numpy()
    labels = names["logits"].argmax(-1)
    assert len(labels) == len(whole) > 3 * 1000
    for start in range(0, len(whole), 1000):  # In every tile, a shift by one frame makes the agreement far worse.
        early, aligned, late = ((np.roll(labels, by) == whole)[start : start + 1000].mean() for by in (-1, 0, 1))
        assert aligned > 0.8 and aligned > max(early, late) + 0.15
    errors, whole_errors = (
        word_errors(words_of(text), TRUTH) for text in (names["transcript"], names["processor"].decode(whole))
    )
    print(f"{errors} word errors, and {whole_errors} whole; {(labels == whole).mean():.1%} of frames agree")
    assert errors <= whole_errors < 0.03 * len(TRUTH)


@pytest.mark.models
def test_wav2vec_stream_takes_chunks_of_any_length(story):
    record(story[0][:480_000])  # With a whole number of strides, the stream's pieces are the file's.
    names = cook(WAV2VEC)
    chunks = np.split(names["sound"], [1, 399, 100_000, 100_000, 450_001])
    close(np.concatenate(list(names["recognise"].stream(chunks))), names["logits"], 1e-4)


@pytest.mark.models
def test_wav2vec_stream_prints_a_growing_transcript(story, capsys):
    record(story[0][:480_399])
    names = cook(WAV2VEC, FRAME_STREAM)
    assert len(names["labels"]) == names["model"]._get_feat_extract_output_lengths(480_399)
    transcript, printed = names["transcript"], capsys.readouterr().out.splitlines()
    assert np.mean(names["labels"] == names["logits"].argmax(-1)) > 0.99
    assert len(printed) >= 2 and printed[-1] == transcript
    assert all(transcript.startswith(line) for line in printed)


# Whisper


def test_whisper_recipe_keeps_each_word_once_in_spite_of_jitter_and_invented_words(monkeypatch, capsys):
    starts = np.arange(0.2, 94, 0.33)

    def whisper(sound, **_):
        """Each sample holds its own time. A piece's times are all off by 60 ms, early and late in turn."""
        first, length = float(sound["raw"][0]), len(sound["raw"]) / RATE
        own = starts - first + (0.06 if round(first) // 20 % 2 else -0.06)
        words = [(f" w{n}", (at, at + 0.3)) for n, at in enumerate(own) if 0 <= at < length - 0.3]
        words += [(" you", (length - 0.02, None))] * (first + length < 95)
        return {"chunks": [{"text": text, "timestamp": span} for text, span in words]}

    monkeypatch.setattr("transformers.pipeline", lambda *_: whisper)
    record(np.arange(95 * RATE + 7) / RATE)
    words = cook(WHISPER, WORD_STREAM)["words"]
    assert [text for text, _, _ in words] == [f"w{n}" for n in range(len(starts))]
    assert abs(np.array([span for _, *span in words]) - starts[:, None] - [0, 0.3]).max() < 0.061
    assert streamed_words(capsys) == words


def streamed_words(capsys):
    printed = capsys.readouterr().out.splitlines()
    assert len(printed) >= 3
    return [word for line in printed for word in ast.literal_eval(line)]


@pytest.mark.models
@pytest.mark.parametrize(("pauses", "silence"), [((0.2,), 0), ((0.2,), 1.37), ((0.3, 3, 1), 0.5)])
def test_whisper_gives_each_word_once_at_its_time(pauses, silence):
    sound, spans = spoken(STORY, pauses)
    record(np.pad(sound, (round(silence * RATE), 0)))  # The silence moves the seams to other words.
    words = cook(WHISPER)["words"]
    heard = words_of(" ".join(text for text, _, _ in words))
    assert len(heard) == len(words)
    rows, true_rows = matches(heard, TRUTH)
    found, true = np.array([span for _, *span in words]), spans + silence
    print(f"{word_errors(heard, TRUTH)} word errors")
    assert word_errors(heard, TRUTH) < 0.025 * len(TRUTH)  # Whisper makes a few by itself.
    wrong = np.concatenate([np.delete(found, rows, 0), np.delete(true, true_rows, 0)])
    seams = np.arange(20, true.max(), 20)
    assert len(seams) >= 3 and (abs(wrong[..., None] - seams) > 3).all()
    errors = abs(found[rows] - true[true_rows])
    print(f"Starts and stops are off by a median of {np.median(errors, 0)} s, and at most {errors.max(0)} s")
    assert np.median(errors) < 0.1 and errors.max() < 1


@pytest.mark.models
def test_whisper_stream_gives_the_words_of_the_file(story, capsys):
    record(story[0])
    assert cook(WHISPER, WORD_STREAM)["words"] == streamed_words(capsys)


# The tagger


@pytest.fixture
def tiny_tagger():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "the", "liver", "is", "normal", "small", "no", "mass", "seen"]
    folder = "dslim/bert-base-NER"
    transformers.BertTokenizer({word: n for n, word in enumerate(words)}).save_pretrained(folder)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=len(words), initializer_range=0.5, **sizes)
    transformers.BertForTokenClassification(config).save_pretrained(folder)
    return np.random.default_rng(0).choice(words[4:], 1200).tolist()


def plain_call(names, words):
    with torch.no_grad():
        return names["model"](**names["tokenizer"](" ".join(words), return_tensors="pt")).logits[0, 1:-1]


@pytest.mark.parametrize(
    ("length", "window", "kept"),
    [
        (1, slice(0, 1), slice(None)),
        (9, slice(0, 9), slice(None)),
        (510, slice(0, 510), slice(None)),
        (511, slice(1, 511), slice(260, None)),
        (1200, slice(382, 892), slice(64, 400)),
        (1200, slice(690, 1200), slice(110, None)),
    ],
)
def test_tagger_scores_each_window_as_a_plain_call_does(tiny_tagger, length, window, kept):
    Path("report.txt").write_text(" ".join(tiny_tagger[:length]))
    names = cook(TAGGER)
    assert names["scores"].shape == (1, length, 2)
    close(names["scores"][0, window][kept], plain_call(names, tiny_tagger[window])[kept], 1e-4)


def test_tagger_gives_every_window_of_a_batch_its_special_tokens_and_mask(tiny_tagger):
    Path("report.txt").write_text("liver")
    names, calls = cook(TAGGER), []
    tokenizer, texts = names["tokenizer"], [" ".join(tiny_tagger[:length]) for length in (1200, 600, 9)]
    names["model"].register_forward_pre_hook(lambda _, __, inputs: calls.append(inputs), with_kwargs=True)
    tokens = tokenizer(texts, add_special_tokens=False, padding=True, return_tensors="pt")
    scores = names["tag"](tokens.input_ids, tokens.attention_mask)
    ids, masks = (torch.cat([call[key] for call in calls]) for key in ("input_ids", "attention_mask"))
    assert ids.shape == (9, 512)
    same(masks == 1, ids != tokenizer.pad_token_id)
    assert (ids[:, 0] == tokenizer.cls_token_id).all()
    assert (ids[range(9), masks.sum(1) - 1] == tokenizer.sep_token_id).all()
    close(scores[2, :9], plain_call(names, tiny_tagger[:9]), 1e-4)


@pytest.mark.models
@pytest.mark.parametrize("words", [12, 370])
def test_tagger_finds_the_entities_of_the_whole_call_in_a_text_that_fits(words):
    Path("report.txt").write_text(text := " ".join(ESSAY[:words]))
    names = cook(TAGGER, ENTITIES)
    close(names["scores"][0], plain_call(names, ESSAY[:words]), 1e-3)
    whole = transformers.pipeline("ner", names["model"], tokenizer=names["tokenizer"], aggregation_strategy="first")
    expected = [{"kind": found["entity_group"], "start": found["start"], "end": found["end"]} for found in whole(text)]
    assert names["entities"] == expected != []


@pytest.mark.models
def test_tagger_finds_the_names_of_a_long_text():
    Path("report.txt").write_text(text := " ".join(ESSAY))
    # In this text, every run of capitalised words is a name, but for these words at the start of a sentence.
    plain = re.sub(r"(?<=\. )(The|A|He|From|In|With|His|More|Their|At)\b", lambda word: word[0].lower(), text)
    truth = {name.span() for name in re.finditer(r"[A-Z]\w*( (von )?[A-Z]\w*)*", plain)}
    names = cook(TAGGER)
    assert names["scores"].shape[1] == 954

    def right_and_wrong(score, windows):
        names["scores"] = fs.sliced(score, windows)(names["tokens"].input_ids, names["tokens"].attention_mask)
        found = {(entity["start"], entity["end"]) for entity in cook(ENTITIES, names=names)["entities"]}
        print(f"{len(found & truth)} of {len(truth)} names, and {len(found - truth)} others")
        return len(found & truth), len(found - truth)

    short = fs.SlidingSlicer((-1, 128), overlap=0.25, unslice_mode="crop", out_axes=(1,))
    assert right_and_wrong(names["score"], names["windows"])[0] > 0.85 * len(truth)
    assert right_and_wrong(names["score"], short) == (len(truth), 0)
    assert right_and_wrong(lambda ids, mask: names["model"](ids, mask).logits, names["windows"])[0] < 0.1 * len(truth)
