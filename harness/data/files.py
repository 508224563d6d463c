"""The files that the recipe's `data` section names. Reading them needs no package beyond the bare install."""

import glob
import os
import re
from collections import Counter

from harness.recipe.data import Data, DataFile
from harness.recipe.encoding import read_text
from netprobe.support.errors import InputError

# What a data set's download or a Spark job leaves beside the records.
_NOT_RECORDS = re.compile(
    r"[._].*|(readme|licen[cs]e|notice)(\..*)?|dataset_(infos?|dict)\.json|state\.json|.*\.(py|ya?ml|lock|crc|jinja)",
    re.IGNORECASE,
)
_MAX_CLASS_FILE_BYTES = 16 << 20


def is_pattern(path: str) -> bool:
    """A file or folder that exists is never a pattern, whatever its name."""
    missing = []
    while not os.path.lexists(path) and path != os.path.dirname(path):
        path, name = os.path.split(path)
        missing.append(name)
    return any(re.search(r"[*?]|\[.+\]", name) for name in missing)


def fixed_part(path: str) -> str:
    """Return the folder in which a pattern starts to search. Any other path is returned as it is."""
    while is_pattern(path):
        path = os.path.dirname(path)
    return path


def expand(files: list[DataFile]) -> list[DataFile]:
    """Replace each folder and each pattern by its files, sorted by path. Each file keeps the entry's weight.

    A folder stands for all files in and below it, except hidden ones, READMEs and the like. In a pattern, `**` matches
    any depth. Any other path stays as it is, even if it does not exist. Raises InputError if an entry has no file.
    """
    return [file.model_copy(update={"path": path}) for file in files for path in _paths_of(file.path)]


def _paths_of(path: str) -> list[str]:
    if os.path.isdir(path):
        found, fault = _files_below(path), "the folder holds no data file"
    elif is_pattern(path):
        folder = fixed_part(path)
        matches = glob.glob(os.path.relpath(path, folder), root_dir=folder, recursive=True)
        if path.endswith(("/*", "/**")):
            matches = [match for match in matches if not _NOT_RECORDS.fullmatch(os.path.basename(match))]
        found = [file for match in matches for file in _files_below(os.path.join(folder, match))]
        fault = "no file matches this pattern"
    else:
        return [path]
    if not found:
        raise InputError(f"{path}: {fault}.")
    return sorted(set(found))


def _files_below(path: str, above: tuple[str, ...] = ()) -> list[str]:
    """`above` holds the folders on the way here, so that a link back to one of them ends the search."""
    if not os.path.isdir(path):
        return [path]
    if (real := os.path.realpath(path)) in above:
        return []
    try:
        names = [name for name in os.listdir(path) if not _NOT_RECORDS.fullmatch(name)]
    except OSError as error:
        raise InputError(f"{path}: the folder cannot be read: {error.strerror}.") from None
    return [file for name in names for file in _files_below(os.path.join(path, name), (*above, real))]


def class_names(data: Data) -> list[str] | None:
    """Return the names in `data.labels`, in order: the list itself, or the lines of its file that are not blank.

    A record's label is one of these names. It may also be a whole number from 0, if no name is a number: then it is a
    position in this list, so 0 is the first name. `read_labelled` makes that change, and so gives names only.
    """
    if not isinstance(path := data.labels, str):
        return path
    try:
        if os.path.getsize(path) > _MAX_CLASS_FILE_BYTES:
            raise InputError(f"data.labels: {path} is over 16 MiB. Name the file of class names, not the data.")
        lines = read_text(path).split("\n")
    except OSError as error:
        raise InputError(f"data.labels: {path} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise InputError(f"data.labels: {path} is not text in a clear encoding. Save it as UTF-8.") from None
    for number, line in enumerate(lines, 1):
        if "\t" in line.strip() or line.startswith(("{", '["')) or line.strip() == "[":
            raise InputError(f"{path}:{number}: data.labels needs one class name on each line, and nothing else.")
    names = [line.strip() for line in lines if line.strip()]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"data.labels: {path} lists {repeated[0][:40]!r} twice. Remove one.")
    if len(names) < 2:
        raise InputError(f"data.labels: {path} needs two or more class names, one on each line.")
    return names
