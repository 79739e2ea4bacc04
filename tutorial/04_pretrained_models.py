# %% [markdown]
# # Pretrained models, past their limits
#
# An image classifier that was trained on 224 x 224 pixels maps a whole photograph, and a BERT that takes 512 tokens
# reads a text of any length. The first run downloads `microsoft/resnet-50` and `dslim/bert-base-NER` from
# Hugging Face.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from skimage import data
from transformers import AutoModelForImageClassification, AutoModelForTokenClassification, AutoTokenizer

import fe_slicing as fs

# %% [markdown]
# ## Where in the photograph is it?
#
# A classifier gives one vector for a window, not one for each pixel. `unslice_mode="grid"` lays those vectors out as
# the windows lay, which makes a heat map for every class.
#
# The photograph is from the Middlebury 2014 stereo benchmark, by Nera Nesic, Porter Westling, Xi Wang, York Kitajima,
# Greg Krathwohl and Daniel Scharstein, and ships with scikit-image.

# %%
resnet = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
photo = data.stereo_motorcycle()[0]
mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])  # ImageNet's.
pixels = ((torch.tensor(photo) / 255 - mean) / std).permute(2, 0, 1)[None]

windows = fs.SlidingSlicer((-1, -1, 224, 224), strides=(0, 0, 69, 74), unslice_mode="grid")
classify = fs.sliced(lambda tiles: resnet(tiles).logits.softmax(-1), windows, slices_per_call=4)
heat = classify(pixels)[0]
print(f"Photograph {photo.shape} -> (classes, rows, columns) {tuple(heat.shape)}")

# %%
corners = [(rows.start, columns.start) for *_, rows, columns in classify.plan(pixels).windows]
tops, lefts = (torch.tensor(starts).unique() for starts in zip(*corners, strict=True))

figure, panels = plt.subplots(1, 3, figsize=(15, 3.8), layout="constrained")
for panel, label in zip(panels, heat.mean((1, 2)).topk(3).indices.tolist(), strict=True):
    name = resnet.config.id2label[label].split(",")[0]
    top, left = corners[heat[label].argmax()]
    print(f"{name}: probability {heat[label].max():.2f} in the window at row {top}, column {left}")
    panel.imshow(photo)
    shown = panel.pcolormesh(lefts + 112, tops + 112, heat[label], vmin=0, vmax=1, cmap="inferno", alpha=0.6)
    panel.add_patch(plt.Rectangle((left, top), 224, 224, fill=False, color="cyan"))
    panel.set(title=name, xlim=(0, photo.shape[1]), ylim=(photo.shape[0], 0), xticks=[], yticks=[])
figure.colorbar(shown, ax=panels, label="probability, at each window's centre")

Path("out").mkdir(exist_ok=True)
figure.savefig("out/04_heat_map.png")

# %% [markdown]
# ## Names in a long text

# %%
TEXT = """
Nicolaus Copernicus studied in Krakow, Bologna and Padua before he settled in Frombork, where he worked out an
astronomy with the sun near its centre. The book was printed in Nuremberg in 1543, the year of his death. A generation
later Tycho Brahe built an observatory on an island between Denmark and Sweden, and measured the positions of the
planets for twenty years without a telescope. He then moved to Prague, where Johannes Kepler became his assistant.
From those measurements Kepler found that the orbit of a planet is an ellipse. In Italy, Galileo Galilei turned a
telescope to the sky and saw four moons going round another planet. He published the news in Venice in 1610, and moved
to Florence in the same year.

Christiaan Huygens, who was born in The Hague, invented the pendulum clock and worked for many years in Paris. In
England, Isaac Newton left Cambridge during the plague and spent the time thinking about light, motion and the
calculus. Edmond Halley later persuaded him to write his results down, and paid for the printing himself, because the
Royal Society had spent its money on a history of fishes. Gottfried Leibniz, who served the court in Hanover, reached
the calculus by his own road, and the quarrel over who had been first outlived them both. Leonhard Euler was born in
Basel and divided his working life between Saint Petersburg and Berlin. He went on publishing after he had lost almost
all of his sight.

Carl Linnaeus travelled through Lapland as a young man, taught in Uppsala, and gave plants and animals the two-part
names that they still carry. Antoine Lavoisier weighed what went into a fire and what came out, and so explained
burning. Alessandro Volta, a professor in Pavia, stacked discs of two metals and obtained a steady current. With such
batteries Humphry Davy isolated sodium and potassium at the Royal Institution in London. His assistant, Michael
Faraday, had been apprenticed to a bookbinder, and went on to discover that a moving magnet drives a current through a
wire. James Clerk Maxwell, who was born in Edinburgh, turned those experiments into equations, and Heinrich Hertz, in
Karlsruhe, produced the waves that the equations had predicted.

Alexander von Humboldt spent five years travelling in what are now Venezuela, Cuba, Colombia, Ecuador, Peru and Mexico.
His account of the journey inspired Charles Darwin, who sailed from Plymouth in 1831 and saw Brazil, Argentina, Chile
and Australia before he came home. More than twenty years later a letter arrived from Alfred Russel Wallace, who had
reached the same idea of natural selection while collecting animals in the islands of Indonesia. Their papers were
read together at the Linnean Society in 1858. At about the same time Gregor Mendel was counting peas in a monastery
garden in Brno, though few people noticed his results until the century had ended. Louis Pasteur, in France, and Robert
Koch, in Germany, showed that particular germs cause particular diseases.

Dmitri Mendeleev, who was born in Siberia, arranged the elements in a table and left gaps for those that nobody had
found yet. Marie Curie left Warsaw to study in Paris, where she and Pierre Curie discovered polonium and radium. Ernest
Rutherford grew up in New Zealand, taught at McGill University in Montreal, and found the nucleus of the atom in
Manchester. Niels Bohr worked with him there, and then founded an institute in Copenhagen. Albert Einstein was
examining patents in Bern when he published special relativity. In 1919 Arthur Eddington sailed to an island off the
coast of Africa to photograph an eclipse, and reported that starlight bends as the general theory says it should. Emmy
Noether proved that symmetries give rise to conservation laws, and later taught at Bryn Mawr College in Pennsylvania.

Srinivasa Ramanujan was a clerk in Madras when he posted pages of theorems to England, and within a few years he was a
fellow of Trinity College. Henrietta Leavitt, at the Harvard College Observatory, found a way to tell how bright
certain stars really are, and Edwin Hubble used it in California to measure the distance to other galaxies. Lise
Meitner, who had fled from Berlin to Stockholm, explained with her nephew how a uranium nucleus splits. Alan Turing
described a universal computing machine in 1936, and Claude Shannon founded information theory at Bell Labs twelve
years later. Katherine Johnson calculated flight paths for NASA in Virginia, and checked the figures for the flight on
which John Glenn went into orbit.
"""

tokenizer = AutoTokenizer.from_pretrained("dslim/bert-base-NER")
bert = AutoModelForTokenClassification.from_pretrained("dslim/bert-base-NER").eval()
encoded = tokenizer(TEXT, add_special_tokens=False, return_tensors="pt", verbose=False)
print(f"The text has {encoded.input_ids.shape[1]} tokens; the model takes {bert.config.max_position_embeddings}")

# %% [markdown]
# BERT expects a marker at each end of its input, so the function adds them to each window and drops their scores.
# Any window up to 510 would fit. `"hann"` favours the window in which a token has the most context on both sides,
# and `finish` turns the blended scores into labels on the way.


# %%
def score_tokens(ids):
    first, last = (torch.full((len(ids), 1), marker) for marker in (tokenizer.cls_token_id, tokenizer.sep_token_id))
    return bert(torch.cat([first, ids, last], dim=1)).logits[:, 1:-1]


passages = fs.SlidingSlicer(
    (-1, 128),
    overlap=0.5,
    pad_mode="partial",  # A short text or a last window is not padded, so BERT needs no attention mask.
    unslice_mode="hann",
    out_axes=(1,),  # The output has one axis more than the input, so say where the tokens are.
    finish=lambda scores: scores.argmax(-1, keepdims=True),
)
label_tokens = fs.sliced(score_tokens, passages, slices_per_call=4)
labels = label_tokens(encoded.input_ids).flatten().tolist()
print(f"Labelled {len(labels)} tokens")

short = encoded.input_ids[:, :20]
with torch.no_grad():
    is_same = torch.equal(label_tokens(short), score_tokens(short).argmax(-1, keepdims=True))
print(f"A text shorter than a window gets the labels of one plain call: {is_same}")

# %% [markdown]
# A word takes the label of its first token. `B-` begins a name, and `I-` carries one on.

# %%
names, previous = [], "O"
for word in dict.fromkeys(encoded.word_ids()):
    token, (start, stop) = encoded.word_to_tokens(word).start, encoded.word_to_chars(word)
    tag = bert.config.id2label[labels[token]]
    if tag.startswith("I-") and tag[2:] == previous[2:]:
        names[-1]["stop"] = stop
    elif tag != "O":
        names.append({"kind": tag[2:], "start": start, "stop": stop, "token": token})
    previous = tag

late = [name for name in names if name["token"] >= 512]
print(f"Found {len(names)} names. Cutting the text at 512 tokens would have lost these {len(late)}:")
for kind in sorted({name["kind"] for name in late}):
    found = (" ".join(TEXT[name["start"] : name["stop"]].split()) for name in late if name["kind"] == kind)
    print(f"{kind}: {', '.join(found)}")
