"""What frozen encoders gave, kept on disk so that each input is encoded once and memory stays flat."""

import os
import sqlite3
from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path

from safetensors.torch import load, save
from torch import Tensor

Tensors = Mapping[str, Tensor]


class Cache:
    """Named tensors under text keys. The main process writes it before training; then any process may read it."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self._readers: dict[int, sqlite3.Connection] = {}

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Cache, (self.path,)

    def _writer(self) -> sqlite3.Connection:
        self.path.parent.mkdir(exist_ok=True)
        connection = sqlite3.connect(self.path)
        connection.execute("CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, tensors BLOB)")
        return connection

    def keys(self) -> set[str]:
        return {key.decode(errors="surrogatepass") for (key,) in self._write("SELECT key FROM entries")}

    def add(self, entries: Iterable[tuple[str, Tensors]]) -> None:
        """All of them or, if the run is killed, none."""
        # Copies, because one embedding may be a view of another.
        rows = [(_key(key), save({k: v.cpu().contiguous().clone() for k, v in each.items()})) for key, each in entries]
        self._write("INSERT OR REPLACE INTO entries VALUES (?, ?)", rows)

    def _write(self, statement: str, rows: list[tuple[bytes, bytes]] | None = None) -> list[tuple[bytes]]:
        try:
            with closing(self._writer()) as connection, connection:
                return (connection.executemany(statement, rows) if rows else connection.execute(statement)).fetchall()
        except sqlite3.Error as error:
            raise OSError(f"Cannot write the cache {self.path} ({error}); free some disk, or delete it.") from None

    def __getitem__(self, key: str) -> dict[str, Tensor]:
        # A connection must not cross a fork into a loader's worker.
        if (reader := self._readers.get(os.getpid())) is None:
            address = f"{self.path.as_uri()}?immutable=1"
            reader = self._readers[os.getpid()] = sqlite3.connect(address, uri=True, check_same_thread=False)
        return load(reader.execute("SELECT tensors FROM entries WHERE key = ?", [_key(key)]).fetchone()[0])

    def close(self) -> None:
        if reader := self._readers.pop(os.getpid(), None):
            reader.close()


def _key(text: str) -> bytes:
    """File names need not be valid Unicode."""
    return text.encode(errors="surrogatepass")
