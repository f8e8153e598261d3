"""Three public sets of short labelled texts, from the corpora of NLTK, which conda-forge ships as nltk_data.

- Film reviews: the sentence polarity dataset v1.0 of Bo Pang and Lillian Lee ("Seeing stars", ACL 2005).
- Questions: the question classification data of Xin Li and Dan Roth ("Learning question classifiers", COLING 2002).
- Headlines: Reuters-21578, Distribution 1.0, of Reuters Ltd. and Carnegie Group, Inc., for research only. It is at
  https://kdd.ics.uci.edu/databases/reuters21578/reuters21578.html
"""

import html
import random
from dataclasses import dataclass
from pathlib import Path

_KINDS = {"ABBR": "abbreviation", "DESC": "description", "ENTY": "thing", "HUM": "person", "LOC": "place"}
_KINDS |= {"NUM": "number"}
_TOPICS = {"earn": "earnings", "acq": "acquisitions", "crude": "oil", "trade": "trade", "interest": "interest rates"}
_TOPICS |= {"ship": "shipping"}


@dataclass(frozen=True)
class LabelledSet:
    name: str
    question: str
    labels: list[str]
    rows: list[tuple[str, str]]  # each text with its label, in a fixed random order


def labelled_sets(corpora: Path, split: str = "test") -> list[LabelledSet]:
    """Shoal's prompt was chosen on the split "training", which shares no row with "test"."""

    def lines(name: str) -> list[str]:
        return (corpora / name).read_text("latin-1").strip().split("\n")

    reviews = [
        (line.strip(), label)
        for label in ("positive", "negative")
        for line in lines(f"sentence_polarity/rt-polarity.{label[:3]}")[split == "test" :: 2]
    ]
    kinds = (line.split(" ", 1) for line in lines("qc/test.txt" if split == "test" else "qc/train.txt"))
    questions = [(text, _KINDS[kind.partition(":")[0]]) for kind, text in kinds]
    headlines = []
    for topic, label in _TOPICS.items():  # as many of each as the rarest has, since two topics are most of the corpus
        names = [line.split()[0] for line in lines("reuters/cats.txt") if line.split()[1:] == [topic]]
        own = [name for name in names if name.startswith(split)][:36]
        headlines += [(html.unescape(lines(f"reuters/{name}")[0]), label) for name in own]
    sets = [
        LabelledSet("film reviews", "What is the sentiment of this film review?", ["positive", "negative"], reviews),
        LabelledSet("questions", "What kind of answer does this question ask for?", [*_KINDS.values()], questions),
        LabelledSet("headlines", "What is this headline about?", [*_TOPICS.values()], headlines),
    ]
    for each in sets:
        random.Random(0).shuffle(each.rows)
    return sets
