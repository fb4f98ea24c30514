"""Arrays of byte strings that kernels can read, and the vocabulary that names hashed features."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from sofia_py.rows.matrix import concatenate_offsets, lengths_to_offsets, select_ragged
from sofia_py.runtime.jit.array_types import Array, Bytes, Indices, Ints, UInt64s, u64
from sofia_py.runtime.jit.decorators import kernel
from sofia_py.runtime.jit.intrinsics import copy_bytes

_SUBSAMPLE_BYTES = 1 << 21
# Names are only displayed, so their memory is capped. Frequent names occur early in a stream.
MAX_VOCABULARY_SIZE = 1 << 20


@dataclass(frozen=True)
class TextArray:
    """One byte string per row, in one buffer: row i is `data[offsets[i] : offsets[i + 1]]`."""

    offsets: Ints = field(metadata={"key": "bounds"})
    data: Bytes

    @staticmethod
    def from_list(texts: Sequence[bytes]) -> TextArray:
        """Return an array of `texts`."""
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        return TextArray(lengths_to_offsets(lengths), np.frombuffer(b"".join(texts), np.uint8))

    @staticmethod
    def concatenate(parts: Sequence[TextArray]) -> TextArray:
        """Return the rows of `parts` in one array."""
        return TextArray(concatenate_offsets([p.offsets for p in parts]), np.concatenate([p.data for p in parts]))

    @staticmethod
    def from_ranges(data: Bytes, starts: Ints, ends: Ints) -> TextArray:
        """Return an array whose row i is a copy of `data[starts[i] : ends[i]]`."""
        offsets = lengths_to_offsets(ends - starts)
        texts = TextArray(offsets, np.empty(offsets[-1], np.uint8))
        _gather_ranges(data, np.ascontiguousarray(starts), texts.offsets, texts.data)
        return texts

    @staticmethod
    def from_mask(mask: Array, text: bytes) -> TextArray:
        """Return an array with `text` where `mask` is true, and empty strings elsewhere."""
        data = np.frombuffer(bytearray(text * int(mask.sum())), np.uint8)
        return TextArray(lengths_to_offsets(mask * len(text)), data)

    @staticmethod
    def join_elementwise(*parts: TextArray) -> TextArray:
        """Return an array whose row i is the concatenation of row i of each part."""
        non_empty = [part for part in parts if len(part.data)] or [parts[0]]
        if len(non_empty) == 1:
            return non_empty[0]
        order = np.arange(len(non_empty) * len(non_empty[0])).reshape(len(non_empty), -1).T.ravel()
        interleaved = TextArray.concatenate(non_empty)[order]
        return TextArray(interleaved.offsets[:: len(non_empty)].copy(), interleaved.data)

    @property
    def lengths(self) -> Ints:
        return np.diff(self.offsets)

    def apply_mask(self, mask: Array) -> TextArray:
        """Return an array in which the rows where `mask` is false are empty."""
        if mask.all():
            return self
        return TextArray(lengths_to_offsets(self.lengths * mask), self.data[np.repeat(mask, self.lengths)])

    def split_first_word(self) -> tuple[TextArray, TextArray]:
        """Return each row's first word, and the remainder after the following whitespace character."""
        starts, ends = self.offsets[:-1], self.offsets[1:]
        blanks = np.append(np.flatnonzero(self.data <= ord(" ")), len(self.data))
        word_ends = np.minimum(blanks[np.searchsorted(blanks, starts)], ends)
        first_words = TextArray.from_ranges(self.data, starts, word_ends)
        return first_words, TextArray.from_ranges(self.data, np.minimum(word_ends + 1, ends), ends)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, selection: slice | Ints) -> TextArray:
        if not isinstance(selection, slice):
            return TextArray.from_ranges(self.data, self.offsets[selection], self.offsets[selection + 1])
        offsets, entries = select_ragged(self.offsets, selection)
        return TextArray(offsets, self.data[entries])

    def get_bytes(self, row: int) -> bytes:
        """Return the string of `row`."""
        return self.data[self.offsets[row] : self.offsets[row + 1]].tobytes()

    def compute_hashes(self) -> UInt64s:
        """Return the 64-bit FNV-1a hash of each row, shape (rows,)."""
        hashes = np.empty(len(self), np.uint64)
        _hash_rows(self.offsets, np.require(self.data, requirements="W"), hashes)
        return hashes


@dataclass(frozen=True)
class Documents:
    """The free text columns of a block of rows."""

    columns: tuple[TextArray, ...]

    @staticmethod
    def concatenate(parts: Sequence[Documents]) -> Documents:
        """Return the rows of `parts` in one block."""
        return Documents(tuple(TextArray.concatenate(texts) for texts in zip(*(part.columns for part in parts))))

    @property
    def lengths(self) -> Ints:
        return np.sum([texts.lengths for texts in self.columns], axis=0)

    def subsample_rows(self) -> Documents:
        """Return evenly spaced rows of about 2 MiB in total, which suffices to find the frequent words."""
        stride = -(-int(self.lengths.sum()) // _SUBSAMPLE_BYTES) or 1
        return self[np.arange(0, len(self.columns[0]), stride)]

    def __getitem__(self, selection: slice | Ints) -> Documents:
        return Documents(tuple(texts[selection] for texts in self.columns))


@kernel()
def _hash_rows(offsets: Ints, data: Bytes, hashes: UInt64s) -> None:
    for i in range(len(hashes)):
        value = u64(0xCBF29CE484222325)  # FNV-1a
        for position in range(u64(offsets[i]), u64(offsets[i + 1])):
            value = (value ^ u64(data[position])) * u64(0x100000001B3)
        hashes[i] = value


@kernel()
def _gather_ranges(data: Bytes, starts: Ints, offsets: Ints, out: Bytes) -> None:
    """Copy the ranges to `out`. NumPy would need an index per byte, at sixteen times the memory of the texts."""
    for i in range(len(starts)):
        copy_bytes(out, offsets[i], data, starts[i], offsets[i + 1] - offsets[i])


@dataclass(frozen=True)
class Vocabulary:
    """The names of hashed features."""

    ids: Indices  # Ascending.
    names: TextArray  # One for each id.
    namespaces: tuple[str, ...] = ()  # The namespaces that the features were taken from. Empty means all.

    def get_name(self, feature: int) -> str | None:
        """Return the name of the id `feature`, or None if it has none."""
        position = int(np.searchsorted(self.ids, np.uint32(feature)))
        has_name = position < len(self.ids) and self.ids[position] == feature
        return self.names.get_bytes(position).decode(errors="backslashreplace") if has_name else None

    def select_ids(self, ids: Indices) -> Vocabulary:
        """Return the vocabulary restricted to `ids`."""
        indices = np.flatnonzero(np.isin(self.ids, ids))
        if len(indices) == len(self.ids):
            return self
        return replace(self, ids=self.ids[indices], names=self.names[indices])

    def validate_fields(self) -> None:
        """Raise ValueError unless there is a name for each id."""
        offsets = self.names.offsets
        is_consistent = len(self.names) == len(self.ids) and offsets[0] == 0 and offsets[-1] == len(self.names.data)
        if not is_consistent or (offsets[1:] < offsets[:-1]).any():
            raise ValueError(f"vocabulary must have {len(self.ids)} names with valid offsets, got {len(self.names)}")


def merge_vocabularies(vocabularies: list[Vocabulary]) -> Vocabulary:
    """Return the union of `vocabularies`. On a collision, or past MAX_VOCABULARY_SIZE, earlier names are kept."""
    ids, first_indices = np.unique(np.concatenate([vocabulary.ids for vocabulary in vocabularies]), return_index=True)
    if len(ids) > MAX_VOCABULARY_SIZE:
        mask = first_indices < np.partition(first_indices, MAX_VOCABULARY_SIZE)[MAX_VOCABULARY_SIZE]
        ids, first_indices = ids[mask], first_indices[mask]
    names = TextArray.concatenate([vocabulary.names for vocabulary in vocabularies])[first_indices]
    return replace(vocabularies[0], ids=ids, names=names)


class VocabularyBuilder:
    """An accumulator for the vocabularies of blocks. It merges rarely, since each merge sorts every id."""

    def __init__(self) -> None:
        self._parts: list[Vocabulary] = []

    def add_vocabulary(self, vocabulary: Vocabulary | None) -> None:
        if vocabulary is None or (self._parts and len(self._parts[0].ids) >= MAX_VOCABULARY_SIZE):
            return
        self._parts.append(vocabulary)
        if sum(len(part.ids) for part in self._parts[1:]) > len(self._parts[0].ids):
            self.build_vocabulary()

    def build_vocabulary(self) -> Vocabulary | None:
        """Return the union of the vocabularies added so far, or None if there are none."""
        if len(self._parts) > 1:
            self._parts = [merge_vocabularies(self._parts)]
        return self._parts[0] if self._parts else None
