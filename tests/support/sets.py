"""Runs `matchserve pairs`, and reads what it wrote."""

import csv
import json
import shutil
import signal
import sqlite3
import subprocess
import time
from contextlib import closing

import cv2
import h5py
import numpy as np
from PIL import ExifTags, Image

from support.counting import requests_to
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


def summary_of(out):
    return json.loads((out / "run.json").read_text())


def index_of(out):
    """Each pair's file."""
    with (out / "index.csv").open(encoding="utf-8", newline="") as file:
        return {(row["image0"], row["image1"]): out / row["file"] for row in csv.DictReader(file)}


def gps_exif(north, east):
    """At so many metres from a place in the south-west, where both signs are negative."""

    def parts(degrees):
        return int(degrees), int(degrees * 60 % 60), round(degrees * 3600 % 60, 5)

    exif = Image.Exif()
    south, west = 33.5 - north / 111_195, 70.6 - east / 111_195 / np.cos(np.radians(33.5))
    exif.get_ifd(ExifTags.IFD.GPSInfo).update({1: "S", 2: parts(south), 3: "W", 4: parts(west), 5: b"\1", 6: 12})
    return exif


def save_aerial(path, ground, centre, heading=0, size=(200, 160), gps=True):
    """The part of `ground` round `centre`, turned anticlockwise by `heading` degrees. A pixel is a metre.

    The result maps the photo's pixels to the ground's.
    """
    to_photo = cv2.getRotationMatrix2D(centre, heading, 1)
    to_photo[:, 2] += np.subtract(size, 1) / 2 - centre
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = gps_exif(-centre[1], centre[0]) if gps else b""
    Image.fromarray(cv2.warpAffine(ground, to_photo, size)).save(path, quality=95, exif=exif)
    return cv2.invertAffineTransform(to_photo)


def kill_after(command, url, model, requests):
    """With SIGKILL, once the server's model has had so many more requests."""
    target = requests_to(url, model) + requests
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while requests_to(url, model) < target and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
