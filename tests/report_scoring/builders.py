"""Synthetic reports, and an untrained encoder that needs no download."""

import csv
import re
from random import Random

FINDINGS = ("pleural effusion", "pneumothorax", "nodule", "atelectasis", "rib fracture", "opacity")


def report(random):
    names = random.sample(FINDINGS, 4)
    there = [
        f"{random.choice(['Small', 'Large'])} {random.choice(['left', 'right'])} {name}."
        for name in names[:2]
    ]
    return " ".join([*there, *(f"No {name}." for name in names[2:]), "The heart is normal."])


def write_table(path, rows, encoding="utf-8", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, rows[0], **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_pairs(folder, count=24):
    """pairs.csv, and the folder `encoder`."""
    import transformers

    folder.mkdir(exist_ok=True)
    random = Random(0)
    rows = [{"reference": report(random), "candidate": report(random)} for _ in range(count)]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    words += sorted(set(re.findall(r"\w+", str(rows).lower())))
    transformers.BertTokenizer({w: n for n, w in enumerate(words)}).save_pretrained(
        folder / "encoder"
    )
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    config = transformers.BertConfig(vocab_size=len(words), hidden_size=16, **sizes)
    transformers.BertModel(config).save_pretrained(folder / "encoder")
    return write_table(folder / "pairs.csv", rows)
