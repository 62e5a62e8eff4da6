"""Entries of a footer on which pyarrow's own accessors abort the process."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow.parquet import encryption
from reading import read
from writers import write_parquet

from tokenloom.schemas.errors import FileError
from tokenloom.schemas.reading import Reading

RECORDS = [{"a": "one", "b": "two", "c": "three"}] * 4


@pytest.mark.skipif(int(pa.__version__.split(".")[0]) < 20, reason="older ones write no histograms of levels")
@pytest.mark.parametrize("name", [b"a", b"c"])
def test_a_column_that_contradicts_the_schema_is_refused(tmp_path, name):
    path = write_parquet(tmp_path / "a.parquet", RECORDS, store_schema=False)
    optional, required = b"\x25\x02\x18\x01" + name, b"\x25\x00\x18\x01" + name
    path.write_bytes(path.read_bytes().replace(optional, required))
    with pytest.raises(FileError, match=r"a\.parquet.*damaged"):
        read(path)
    assert read(path, Reading(fields=("b",))) == [{"b": "two"}] * 4


class Keys(encryption.KmsClient):
    def wrap_key(self, key_bytes, master_key_identifier):
        return key_bytes.hex()


def test_an_encrypted_column_is_refused_where_it_is_needed(tmp_path):
    path = tmp_path / "a.parquet"
    settings = encryption.EncryptionConfiguration(footer_key="f", column_keys={"k": ["c"]}, plaintext_footer=True)
    factory = encryption.CryptoFactory(lambda _: Keys())
    properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), settings)
    pq.write_table(pa.Table.from_pylist(RECORDS), path, encryption_properties=properties)
    with pytest.raises(FileError, match=r"a\.parquet.* is encrypted"):
        read(path)
    assert read(path, Reading(fields=("b",))) == [{"b": "two"}] * 4
