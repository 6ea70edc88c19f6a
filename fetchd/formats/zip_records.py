"""The records of a zip file, as its specification (APPNOTE.TXT) lays them out."""

import struct

# Signature, version needed, flags, method, time and date, CRC, packed size, size, and the lengths
# of the name and the extra field.
LOCAL = struct.Struct("<4sHHHIIIIHH")
LOCAL_MAGIC = b"PK\x03\x04"

# Signature, version made by, then as above, then comment length, disk, attributes and offset.
CENTRAL = struct.Struct("<4sHHHHIIIIHHHHHII")
CENTRAL_MAGIC = b"PK\x01\x02"

# Signature, two disk numbers, two member counts, directory size and offset, comment length.
END = struct.Struct("<4sHHHHIIH")
END_MAGIC = b"PK\x05\x06"

# Signature, record size, two versions, then the same six numbers as above, wider.
END64 = struct.Struct("<4sQHHIIQQQQ")
END64_MAGIC = b"PK\x06\x06"

# Signature, disk, offset of the record above, disk count.
LOCATOR = struct.Struct("<4sIQI")
LOCATOR_MAGIC = b"PK\x06\x07"

EXTRA = struct.Struct("<HH")  # Id and length.
ZIP64_EXTRA_ID = 1
SEE_ZIP64 = 0xFFFFFFFF  # Stands for a number that is in the zip64 record.

ENCRYPTED_FLAG = 1
UTF8_FLAG = 1 << 11
STORED = 0
DEFLATED = 8

MACOS_LITTER = "__MACOSX/"  # Finder adds a file here for each real one, under almost the same name.
