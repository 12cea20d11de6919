import random
import zlib

import pytest

from ckptsvc import DamagedCheckpoint
from ckptsvc.catalog import Checksums, Extent
from ckptsvc.reading import ChecksumVerifier, UnreadBytes
from ckptsvc.storage import Store


def verify_random_reads(rng, path, intact):
    """Reads that overlap, leave gaps and cross from one extent into the next."""
    store = Store()
    file, data = store.file(str(path)), memoryview(path.read_bytes())
    extents = [Extent(start, stop, zlib.crc32(intact[start:stop])) for start, stop in ((10, 500), (500, 990))]
    verifier = ChecksumVerifier({file: Checksums(extents)})
    for start, stop in [(499, 501), *(sorted(rng.sample(range(0, 1001, 10), 2)) for _ in range(rng.randrange(12)))]:
        verifier.count(file, start, data[start:stop])
    with store.reader() as reader:
        verifier.finish(reader, UnreadBytes.READ)
    return verifier


@pytest.mark.parametrize("seed", range(50))
def test_reads_in_any_order_check_every_byte(seed, tmp_path):
    rng = random.Random(seed)
    intact = rng.randbytes(1000)
    (path := tmp_path / "file").write_bytes(intact)
    assert verify_random_reads(rng, path, intact).checked_bytes == 980
    corrupt = bytearray(intact)
    corrupt[rng.randrange(10, 990)] ^= 4
    path.write_bytes(corrupt)
    with pytest.raises(DamagedCheckpoint, match="checksum"):
        verify_random_reads(rng, path, intact)
