"""Which split a file belongs to, going by the folders above it."""

import re
from collections import defaultdict
from collections.abc import Collection

TRAIN, VALIDATION, TEST = "train", "validation", "test"
SPELLINGS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout", "heldout"), TEST),
}
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPELLINGS)})(?=(?:set|data|images|[ab])?(?![a-z]))")

Folder = tuple[str, ...]


def canonical(name: str) -> str:
    """ "Val" and "validation" are one split."""
    return SPELLINGS.get(name.strip().lower(), name)


def _splits_among(names: Collection[str], wanted: str | None) -> dict[str, str]:
    """Of sibling folders, those that are splits and not classes."""
    matches = {name: match for name in names if (match := _SPLIT_WORD.search(name.lower()))}
    # train2017 and val2017 are splits, because they differ in that word alone; "bullet train" and "test tube" are not.
    frames = defaultdict(set)
    for name, match in matches.items():
        frames[_SPLIT_WORD.sub("", name.lower(), 1)].add(SPELLINGS[match[1]])
    if any(TRAIN in splits and len(splits) > 1 for splits in frames.values()):
        found = {name: SPELLINGS[match[1]] for name, match in matches.items()}
        kept = {n: s for n, s in found.items() if s != TRAIN or len(frames[_SPLIT_WORD.sub("", n.lower(), 1)]) > 1}
    else:
        kept = {name: canonical(name) for name in names if name.lower() in SPELLINGS}
        if any(split != TRAIN for split in kept.values()):
            kept |= {name: TRAIN for name, match in matches.items() if SPELLINGS[match[1]] == TRAIN}
        elif set(names) - {wanted} - kept.keys():
            # Beside "car" and "plane", "train" is a class.
            return {}
    if wanted in names and wanted not in kept and (kept or len(names) == 1):
        kept[str(wanted)] = str(wanted)
    return kept


def splits_of(folders: Collection[Folder], wanted: str | None = None) -> dict[Folder, tuple[str | None, Folder]]:
    """For each folder that holds data: its split, and its path without the part that names the split.

    Splits may lie at any depth, and the outermost counts. With none at all everything is TRAIN; otherwise a folder
    outside them has None. `wanted` may be a name of the user's own.
    """
    children = defaultdict(set)
    for folder in folders:
        for depth, name in enumerate(folder):
            children[folder[:depth]].add(name)
    splits = {parent: _splits_among(names, None if parent else wanted) for parent, names in children.items()}

    def place(folder: Folder) -> tuple[str | None, Folder]:
        for depth, name in enumerate(folder):
            if name in splits[folder[:depth]]:
                return splits[folder[:depth]][name], folder[:depth] + folder[depth + 1 :]
        return None, folder

    places = {folder: place(folder) for folder in folders}
    # A train/ that stands beside nothing but other data keeps nothing apart.
    found = {split for split, _ in places.values()}
    return {folder: (TRAIN, folder) for folder in folders} if found in ({None}, {None, TRAIN}) else places
