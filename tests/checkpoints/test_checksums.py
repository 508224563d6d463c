"""No changed byte of a checkpoint goes unnoticed."""

import errno
import os
import stat

import numpy as np
import pytest
from safetensors.numpy import load_file

from harness.checkpoints.folder import DamagedCheckpoint, ExportDetails, Manifest, SavedFile
from harness.checkpoints.pieces import WEIGHT, PendingPiece, Piece, PieceReader, Split, write_pieces
from netprobe.support.errors import InputError
from netprobe.support.files import publish

VALUES = np.arange(1, 7, dtype="float32")
FIRST_HALF = Piece("w", WEIGHT, Split(), (6,), 0, 3)


def write(folder, values=VALUES):
    folder.mkdir()
    path = folder / "weights-0.safetensors"
    checksum = write_pieces(path, [PendingPiece(Piece("w", WEIGHT, Split(), (6,), 0, 6), "F32", lambda: values)])
    files = [SavedFile(path.name, path.stat().st_size, 0, checksum)]
    Manifest(1, "id", {"nnodes": 1}, False, files, "paddleformers", ExportDetails(config={2: 0.5})).write(folder)
    return folder


@pytest.mark.parametrize("name", ["weights-0.safetensors", "checkpoint.json"])
def test_a_flipped_bit_is_found_wherever_it_lies(tmp_path, name):
    folder = write(tmp_path / "checkpoint-1")
    assert PieceReader(folder).read(FIRST_HALF).tolist() == [1, 2, 3]
    sound = (folder / name).read_bytes()
    for at in range(len(sound)):
        (folder / name).write_bytes(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
        with pytest.raises(InputError, match=r"is damaged|has format 3"):
            PieceReader(folder).read(FIRST_HALF)


def test_a_sound_file_of_another_save_is_found(tmp_path):
    ours, other = write(tmp_path / "checkpoint-1"), write(tmp_path / "other", -VALUES)
    (other / "weights-0.safetensors").replace(ours / "weights-0.safetensors")
    with pytest.raises(DamagedCheckpoint, match=r"header of weights-0\.safetensors"):
        PieceReader(ours)


def test_the_files_are_plain_safetensors(tmp_path):
    assert load_file(write(tmp_path / "checkpoint-1") / "weights-0.safetensors")["w:weight"].tolist() == VALUES.tolist()


@pytest.mark.parametrize("number", [errno.EINVAL, errno.EIO])
def test_only_a_file_system_that_cannot_flush_folders_is_tolerated(tmp_path, monkeypatch, number):
    def fsync(descriptor):
        assert stat.S_ISDIR(os.fstat(descriptor).st_mode)
        raise OSError(number, os.strerror(number))

    draft = write(tmp_path / "draft")
    monkeypatch.setattr(os, "fsync", fsync)
    if number == errno.EINVAL:
        publish(draft, tmp_path / "final")
        assert PieceReader(tmp_path / "final").whole("w").tolist() == VALUES.tolist()
    else:
        with pytest.raises(OSError, match="Input/output"):
            publish(draft, tmp_path / "final")
