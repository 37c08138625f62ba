"""The results so far, as JSON and as Markdown, in a folder that another machine can go on with."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean

COLUMNS = (
    "Set", "Method", "Options", "Keypoints", "Pairs verified", "Overlaps verified", "Registered", "Points",
    "Track length", "AUC 1°, 3°, 5°", "Seeds", "Seconds", "Notes",
)  # fmt: skip


@dataclass
class Row:
    photo_set: str
    method: str
    # Those of `matchserve pairs`, which a peer follows as far as it can.
    options: list[str]
    format: str = "colmap"
    photos: int = 0
    machine: str = ""
    seconds: float | None = None
    database: dict[str, float] = field(default_factory=dict)
    # The mapper's figures, by seed.
    models: dict[str, dict[str, float]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def key(self) -> str:
        return re.sub(r"[^\w.]+", "-", "_".join([self.photo_set, self.method, self.format, *self.options]))

    def means(self) -> dict[str, float]:
        models = list(self.models.values())
        return {name: fmean(model[name] for model in models) for name in models[0]} if models else {}

    def __str__(self) -> str:
        figures = self.database | self.means() | ({} if self.seconds is None else {"seconds": self.seconds})

        def cell(form: str) -> str:
            return form.format(**figures) if set(re.findall(r"{(\w+)", form)) <= set(figures) else ""

        more = " ({in_any_model:.1f} in any model)" * (figures.get("in_any_model") != figures.get("registered"))
        cells = [
            self.photo_set,
            self.method,
            f"`{' '.join([*self.options, '--format', self.format])}`",
            cell("{keypoints:,.0f}"),
            cell("{verified} of {pairs}"),
            cell("{overlaps_verified} of {overlaps_tried}"),
            cell(f"{{registered:.1f}} of {self.photos}{more}"),
            cell("{points:,.0f}"),
            cell("{track_length:.2f}"),
            cell("{auc_1:.1f}, {auc_3:.1f}, {auc_5:.1f}"),
            str(len(self.models) or ""),
            cell("{seconds:.2f}"),
            "; ".join(self.notes).replace("|", "/"),
        ]
        return f"| {' | '.join(cells)} |"


class Table:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        path = folder / "results.json"
        rows = [Row(**fields) for fields in json.loads(path.read_text())] if path.is_file() else []
        self.rows = {row.key: row for row in rows}

    def database_of(self, row: Row) -> Path:
        return self._folder / "databases" / f"{row.key}.db"

    def record(self, row: Row) -> None:
        self.rows[row.key] = row
        as_json = json.dumps([asdict(one) for one in self.rows.values()], indent=1)
        for name, text in ("results.json", as_json), ("results.md", str(self)):
            (self._folder / "partial").write_text(f"{text}\n", encoding="utf-8")
            (self._folder / "partial").replace(self._folder / name)

    def __str__(self) -> str:
        rows = sorted(self.rows.values(), key=lambda row: row.photo_set)
        machines = "; ".join(sorted({row.machine for row in rows}))
        lines = [f"| {' | '.join(COLUMNS)} |", "|---" * len(COLUMNS) + "|", *map(str, rows)]
        return "\n".join([*lines, "", f"Seconds are from files to the database or to hloc's files, on {machines}."])
