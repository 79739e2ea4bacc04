"""Synthetic speech, whose words and their times are known."""

import difflib
import itertools
import re

import numpy as np
from scipy import signal

RATE = 16_000
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"  # Trained on LJ Speech, by Keith Ito and Linda Johnson.
UNSTRESSED = {"a": "ɐ", "the": "ðə", "to": "tə", "of": "ʌv"}  # Alone, these words would be stressed.
STORY = """
The old ferry left the village early in the morning, before the market had opened. Most of the people on board were
farmers who carried baskets of apples and fresh bread. A young teacher stood near the window and watched the birds
follow the boat across the water. She had never visited the island, but her brother had written about it many times.
His letters described a small school with a red door, and a garden full of yellow flowers. When the wind became
stronger, the captain asked everyone to move inside. The children played with a little dog while their parents talked
about the price of coffee. After an hour the clouds began to break, and the mountains appeared in the distance. Several
fishermen were already working on the beach, pulling their heavy nets over the sand. The teacher picked up her bag and
walked slowly along the narrow street. Nobody was waiting at the station, so she asked a friendly woman for directions.
The woman smiled and pointed toward a stone building at the top of the hill. It was very very quiet there, and the
door was open. Inside she found her brother painting the kitchen, with music playing on the radio. They cooked dinner
together that evening, and made plans for the coming winter.
"""


def spoken(text, pauses=(0.2,)):
    """The sound of a text at 16 kHz, and each word's start and stop in seconds. Sentences take the pauses in turn."""
    import piper
    from huggingface_hub import hf_hub_download

    files = [hf_hub_download("rhasspy/piper-voices", VOICE + suffix) for suffix in ("", ".json")]
    speaker = piper.PiperVoice.load(*files, include_alignments=True)
    without_noise = piper.SynthesisConfig(noise_scale=0, noise_w_scale=0)
    rate = speaker.config.sample_rate
    sounds, spans = [np.zeros(rate // 5 * 2)], []
    for sentence, pause in zip(re.findall(r"[^.]+\.", text), itertools.cycle(pauses)):
        # Word by word, since the phonemes of a whole sentence run some words together.
        words = [
            UNSTRESSED.get(word.lower()) or "".join(speaker.phonemize(word)[0]).strip() for word in sentence.split()
        ]
        phonemes = " ".join(words)
        ids = speaker.phonemes_to_ids(list(phonemes))
        sound, lengths = speaker.phoneme_ids_to_audio(ids, without_noise, include_alignments=True)
        # The ids are a start mark and the phonemes, each followed by a blank, and then an end mark.
        edges = sum(map(len, sounds)) + np.cumsum(lengths)[1::2]
        spans += [edges[list(word.span())] for word in re.finditer(r"[^ ,.]+", phonemes)]
        sounds += [sound, np.zeros(round(pause * rate))]
    sound = signal.resample_poly(np.concatenate(sounds), RATE, rate)
    hiss = np.random.default_rng(0).normal(0, 0.001, len(sound))  # No microphone records exact zeros.
    return (0.9 * sound / abs(sound).max() + hiss).astype("float32"), np.array(spans) / rate


def words_of(text):
    return re.findall(r"[a-z']+", text.lower())


def matches(heard, truth):
    """The positions of the words that are right, in each of the two lists."""
    runs = difflib.SequenceMatcher(None, heard, truth, autojunk=False).get_matching_blocks()
    return np.transpose([(run.a + n, run.b + n) for run in runs for n in range(run.size)])


def word_errors(heard, truth):
    """The number of words that are changed, added or left out."""
    changes = difflib.SequenceMatcher(None, heard, truth, autojunk=False).get_opcodes()
    return sum(max(b - a, d - c) for kind, a, b, c, d in changes if kind != "equal")
