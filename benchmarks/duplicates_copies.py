"""Near-copies of real images, as the web makes them."""

import io

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from dataselect.pool import reading, sources
from dataselect.work.files import atomic

KINDS = ("resized", "recompressed", "cropped", "all three")


def read_images(source):
    return [sample.image for shard in sources.scan([str(source)]).shards for sample in reading.read(shard)]


def near_copy(data, kind, random):
    """Resized to 50–150 %, saved at JPEG quality 30–70, or cut to 85–97 % of each side at any offset."""
    image = Image.open(io.BytesIO(data)).convert("RGB")
    if kind in ("cropped", "all three"):
        size = (image.size * random.uniform(0.85, 0.97, 2)).round().astype(int)
        corner = random.integers(image.size - size + 1)
        image = image.crop((*corner.tolist(), *(corner + size).tolist()))
    if kind in ("resized", "all three"):
        scale, method = (
            random.uniform(0.5, 1.5),
            random.choice([Image.BILINEAR, Image.BICUBIC, Image.LANCZOS]),
        )
        image = image.resize([max(round(side * scale), 1) for side in image.size], int(method))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=int(random.integers(30, 71)) if kind in KINDS[1::2] else 90)
    return buffer.getvalue()


def put_copies(path, images, origins, random):
    """One Parquet shard with a copy of each of the `origins`, of each kind in turn. Returns the copies."""
    copies = [
        near_copy(images[origin], KINDS[row % len(KINDS)], random) for row, origin in enumerate(origins)
    ]
    put_images(path, copies)
    return copies


def put_images(path, images):
    """A shard that is there already keeps its stamp, and so its cached results."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(path) as temporary:
            pq.write_table(pa.table({"jpg": images}), temporary, row_group_size=250)
