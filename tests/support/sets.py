"""Runs `matchserve pairs`, and reads what it wrote."""

import shutil
import sqlite3
from contextlib import closing

import h5py
import numpy as np

from support.in_process import matchserve_here

FORMATS = ["npz", "hloc", "colmap"]


def run_pairs(url, source, out, *arguments, status=0):
    result = matchserve_here("pairs", source, f"--url={url}", "--model=sift", "--no-progress", "--out", out, *arguments)
    assert result.returncode == status, result.stderr
    return result


def files_in(folder):
    """All but the hidden ones."""
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {name: path.read_bytes() for path in paths if not (name := str(path.relative_to(folder))).startswith(".")}


def backed_up(out):
    return {item for backup in out.glob(".matchserve-backups/*") for item in files_in(backup).items()}


def rows_of(database, table):
    """Through SQLite, since opening it with pycolmap would change its schema."""
    with closing(sqlite3.connect(database)) as connection:
        return connection.execute(f"SELECT * FROM {table}").fetchall()


def arrays_in(folder):
    """Of the .npz and .h5 files."""
    arrays = {f"{path.name}/{name}": array for path in folder.glob("*.npz") for name, array in np.load(path).items()}
    for path in folder.glob("*.h5"):
        with h5py.File(path) as file:
            names = []
            file.visit(names.append)
            arrays |= {f"{path.name}/{name}": file[name][()] for name in names if isinstance(file[name], h5py.Dataset)}
    return arrays


def copy_photos(source, folder, names):
    folder.mkdir(exist_ok=True)
    for name in names:
        shutil.copy(source / name, folder)
    return folder
