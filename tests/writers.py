"""Writers of the formats that tokenloom reads, each from the format's own description."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

COMPRESSORS = {
    "zst": zstandard.compress,
    "zstd": zstandard.compress,
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "br": lambda data: pa.compress(data, "brotli", asbytes=True),
    "snappy": lambda data: pa.compress(data, "snappy", asbytes=True),
}


def write_bytes(path, data):
    """Compresses as the name says."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(COMPRESSORS.get(path.suffix[1:].lower(), bytes)(data))
    return path


def npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def _mds_value(encoding, value):
    name, *details = encoding.split(":")
    if name != "ndarray":
        encoders = {"str": str.encode, "json": lambda value: json.dumps(value).encode(), "pkl": pickle.dumps}
        if name in encoders or name == "bytes":
            return encoders.get(name, bytes)(value)
        return np.array(value, name).tobytes()
    array = np.asarray(value, details[0] if details else None)
    dtype = bytes([array.itemsize * 8 + "uif".index(array.dtype.kind)])
    shape = bytes([array.ndim << 2 | 2]) + np.array(array.shape, "<u4").tobytes()
    return b"".join([dtype, shape][len(details) :]) + array.tobytes()


def write_mds(folder, records, encodings=None, compression=None, shard_rows=None):
    """By default strings are "str" and all else is "pkl". `compression` is "zstd", "gz", "bz2", "br" or "snappy"."""
    encodings = {name: "str" if isinstance(value, str) else "pkl" for name, value in records[0].items()} | (
        encodings or {}
    )
    names = sorted(encodings)
    fixed = [encodings[name].startswith(("int", "uint", "float")) or encodings[name].count(":") == 2 for name in names]
    shards, step = [], shard_rows or len(records)
    for first in range(0, len(records), step):
        samples = []
        for record in records[first : first + step]:
            values = [_mds_value(encodings[name], record[name]) for name in names]
            lengths = [len(value) for value, is_fixed in zip(values, fixed, strict=True) if not is_fixed]
            samples.append(np.array(lengths, "<u4").tobytes() + b"".join(values))
        shard = {
            "column_encodings": [encodings[name] for name in names],
            "column_names": names,
            "column_sizes": [len(value) if is_fixed else None for value, is_fixed in zip(values, fixed, strict=True)],
            "compression": compression,
            "format": "mds",
            "hashes": [],
            "size_limit": None,
            "version": 2,
        }
        about = json.dumps(shard).encode()
        offsets = np.cumsum([4 * (len(samples) + 2) + len(about), *map(len, samples)])
        data = np.array([len(samples), *offsets], "<u4").tobytes() + about + b"".join(samples)
        name = f"shard.{len(shards):05}.mds"
        path = write_bytes(folder / (f"{name}.{compression}" if compression else name), data)
        stored = {"basename": path.name, "bytes": path.stat().st_size, "hashes": {}}
        raw = {"basename": name, "bytes": len(data), "hashes": {}}
        shards.append(shard | {"samples": len(samples), "raw_data": raw, "zip_data": stored if compression else None})
    (folder / "index.json").write_text(json.dumps({"shards": shards, "version": 2}))
    return folder


def _table(records, schema=None):
    rows = [{key: v.tolist() if isinstance(v, np.ndarray) else v for key, v in record.items()} for record in records]
    return pa.Table.from_pylist(rows, schema)


def write_parquet(path, records, group_rows=None, schema=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(_table(records, schema), path, row_group_size=group_rows, **options)
    return path


def write_arrow(path, records, batch_rows=1000, schema=None):
    table, sink = _table(records, schema), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=batch_rows)
    return write_bytes(path, sink.getvalue().to_pybytes())


def write_saved_dataset(folder, records, shard_rows=None):
    """The folder that `save_to_disk` makes, without the time it takes to import `datasets`."""
    step, schema = shard_rows or len(records), _table(records).schema
    parts = [records[first : first + step] for first in range(0, len(records), step)]
    names = [f"data-{number:05}-of-{len(parts):05}.arrow" for number in range(len(parts))]
    for name, part in zip(names, parts, strict=True):
        write_arrow(folder / name, part, schema=schema)
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": name} for name in names]}))
    (folder / "dataset_info.json").write_text("{}")
    return folder


def write_megatron(prefix, documents, dtype="uint16", sequence_length=None):
    """Writes prefix.bin and prefix.idx, and returns the first. `sequence_length` cuts documents into sequences."""
    sequences, edges = [], [0]
    for ids in documents:
        step = sequence_length or max(1, len(ids))
        sequences += [np.asarray(ids[first : first + step], dtype) for first in range(0, len(ids), step)]
        edges.append(len(sequences))
    code = {"uint8": 1, "int32": 4, "int64": 5, "uint16": 8}[dtype]
    index = [
        struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, code, len(sequences), len(edges)),
        np.array([len(ids) for ids in sequences], "<i4").tobytes(),
        np.cumsum([0, *(ids.nbytes for ids in sequences)], dtype="<i8")[:-1].tobytes(),
        np.array(edges, "<i8").tobytes(),
    ]
    write_bytes(prefix.with_name(f"{prefix.name}.idx"), b"".join(index))
    return write_bytes(prefix.with_name(f"{prefix.name}.bin"), b"".join(ids.tobytes() for ids in sequences))
