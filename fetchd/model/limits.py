"""Stated limits. Each is far above real use, and a file past one gets a quick FormatError."""

MAX_JSON_BYTES = 100_000_000  # A manifest, index or header. The same as safetensors' own limit.
MAX_JSON_DEPTH = 200
MAX_JSON_VALUES = 12_000_000  # Parsed, a value takes many times the bytes of its text.
MAX_NPY_HEADER_BYTES = 256 * 1024
MAX_ZIP_DIRECTORY_BYTES = 256 * 1024**2
MAX_TENSORS = 1_000_000
MAX_RANK = 64  # numpy's.
MAX_TENSOR_BYTES = 1024**4
MAX_ITEM_BYTES = 64 * 1024**2  # One element of a string or record dtype.
MAX_NAME_BYTES = 16 * 1024
MAX_REDIRECTS = 20
MAX_SHARDS = 1_000_000  # In one TensorFlow.js manifest.
MAX_POINTERS = 4  # Manifests in a row that only name another.
MAX_RECORDS = 10_000  # Checkpoints that follow each other in one file.
MAX_JOINED_ZIPS = 100  # Each is found by walking back over all the later ones.
MAX_ARCHIVE_MEMBERS = 10_000  # With those of the archives inside it.
MAX_ARCHIVE_DEPTH = 3  # Archives around a zip or a tar.
MAX_TAR_HEADER_BYTES = 64 * 1024  # Of a long name or a pax record.
MAX_TAR_GLOBAL_RECORDS = 100  # Every member gets a copy of them.
MAX_PACKINGS = 2  # A .gz file, which a server then compresses again.
MAX_WINDOW_BYTES = 128 * 1024**2  # To unpack, `xz -9` needs 65 MiB and `zstd --long` 128.

MAX_GGUF_HEADER_BYTES = 100_000_000
MAX_GGUF_KEYS = 100_000
MAX_GGUF_VALUES = 2_000_000  # The largest vocabularies, with their merges, have about a million.
MAX_GGUF_DEPTH = 16
MAX_GGUF_SPLITS = 10_000

MAX_ONNX_FIELDS = 5_000_000  # A node takes about thirty. Packed weights take one.
MAX_ONNX_TEXT_BYTES = 64 * 1024**2
MAX_ONNX_DEPTH = 100  # protobuf's own.
MAX_ONNX_SPARSE_BYTES = 64 * 1024**2  # One tensor's values and indices, which are held in memory.

# Flax, HDF5, TensorFlow and TFLite.
MAX_TREE_DEPTH = 100
MAX_ALL_NAMES_BYTES = 64 * 1024**2  # A name repeats its whole path.
MAX_METADATA_BYTES = 32 * 1024**2  # All of a file that is parsed and is no tensor.
MAX_MSGPACK_VALUES = 2_000_000
MAX_BUNDLE_INDEX_BYTES = 64 * 1024**2
MAX_SLICES = 10_000  # Of one partitioned variable.
MAX_STRING_BYTES = 2**32 - 1
MAX_SCALES = 2_000_000
FREE_SPARSE_ITEMS = 2**20
MAX_SPARSE_ITEMS = 2**24  # Of one TFLite tensor, when it is dense.
FREE_FLATBUFFER_BYTES = 1024**2
MAX_FLATBUFFER_GROWTH = 8  # Tables share the lists of their fields, which are read for each.
MAX_HDF5_CHUNKS = 1_000_000
MAX_HDF5_SHARDS = 1_000
MAX_HDF5_ATTRIBUTE_ITEMS = 1_000_000
MAX_HDF5_STEP_SECONDS = 3  # Of processor time, for one object, chunk or block of values.
MAX_HDF5_MEMORY_BYTES = 512 * 1024**2

MAX_PICKLE_STEPS = 6_000_000  # A tensor takes about 30.
MAX_PICKLE_OBJECTS = 1_000_000  # Dicts and what calls would make. A tensor takes two.
MAX_PICKLE_DEPTH = 100
MAX_PICKLE_NUMBER_BYTES = 1024
# A pickle may mention one object many times, and each mention is spelled out.
FREE_PICKLE_VALUES = 100_000
MAX_PICKLE_GROWTH = 2
MAX_SPARSE_BYTES = 1024**3  # The indices and values of one tensor, which are held in memory.

FREE_UNPACKED_BYTES = 1024**3
MAX_EXPANSION = 200

# Tied weights name the same bytes a few times, or once for each layer. Every use is written out.
FREE_REPEATED_BYTES = 256 * 1024**2
MAX_REPEATS = 64

# A graph spells out what its file says once, such as a shared layer's config for every call.
FREE_GRAPH_BYTES = 16 * 1024**2
MAX_GRAPH_GROWTH = 4


def max_unpacked_bytes(packed_bytes: int) -> int:
    """How far compressed data may expand.

    A ratio alone cannot tell a bomb from a real tensor of zeros, since both deflate about 1000:1.
    So the first gibibyte is free, and the ratio holds beyond it.
    """
    return FREE_UNPACKED_BYTES + MAX_EXPANSION * packed_bytes
