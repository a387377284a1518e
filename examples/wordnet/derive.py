"""Writes links.json.xz from WordNet 3.0, as Debian's wordnet-base installs it.

python -m examples.wordnet.derive /usr/share/wordnet
"""

import argparse
import json
import lzma
from pathlib import Path

from examples.wordnet.data import LINKS_FILE

# Pointers whose inverse is another pointer are kept in one direction, and these in one order:
# otherwise most held-out links could be read backwards from the training set.
SYMMETRIC = {
    "!": "antonym",
    "+": "derivation",
    "=": "attribute",
    "^": "see also",
    "$": "verb group",
    "&": "similar to",
}
RELATIONS = SYMMETRIC | {
    "@": "hypernym",
    "@i": "instance of",
    "#m": "member of",
    "#s": "substance of",
    "#p": "part of",
    ";c": "topic",
    ";r": "region",
    ";u": "usage",
    "*": "entails",
    ">": "causes",
    "<": "participle of",
    "\\": "pertains to",
}
FILES = {"n": "noun", "v": "verb", "a": "adj", "r": "adv"}


def derive(folder: Path) -> dict[str, list]:
    index, names, pointers = {}, [], []
    for part, suffix in FILES.items():
        for line in (folder / f"data.{suffix}").read_text().splitlines():
            if line.startswith(" "):  # The licence.
                continue
            offset, _, _, words, *fields = line.split()
            index[part, offset] = len(names)
            names.append(f"{fields[0].split('(')[0]}.{part}")
            count, *fields = fields[2 * int(words, 16) :]
            pointers += [
                (index[part, offset], *fields[i : i + 3]) for i in range(0, 4 * int(count), 4)
            ]
    links = set()
    for head, symbol, offset, part in pointers:
        tail = index["a" if part == "s" else part, offset]
        if symbol in RELATIONS and head != tail:
            head, tail = sorted((head, tail)) if symbol in SYMMETRIC else (head, tail)
            links.add((head, list(RELATIONS).index(symbol), tail))
    return {"names": names, "relations": list(RELATIONS.values()), "links": sorted(links)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    text = json.dumps(derive(parser.parse_args().folder), separators=(",", ":"))
    LINKS_FILE.write_bytes(lzma.compress(text.encode()))
