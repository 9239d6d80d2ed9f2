"""Small videos, whole and damaged."""

import av
import numpy as np


def film(path, images, codec="libx264", pixels=None, matrix=None, rate=10, encoder=None, format=None, **options):
    """Write `images`. `matrix` is the display matrix `[[a, b], [c, d]]`, and `encoder` holds the codec's options."""
    with av.open(str(path), "w", format, options=options) as container:
        track = container.add_stream(codec, rate=rate, options=encoder)
        context = track.codec_context
        context.height, context.width = images[0].shape[:2]
        context.pix_fmt = pixels or ("yuv444p" if codec == "libx264" else "yuv420p")
        if matrix is not None:
            (a, b), (c, d) = np.round(np.array(matrix) * 2**16).astype(int).tolist()
            track.set_display_matrix([a, b, 0, c, d, 0, 0, 0, 2**30])
        for image in images:
            container.mux(track.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(image), format="rgb24")))
        container.mux(track.encode())
    return path


def blank_packet(path, index):
    """Fill one packet of an MP4 file with zeros, as a failed write does. Returns the time of its frame."""
    with av.open(str(path)) as container:
        packet = list(container.demux())[index]
    with path.open("r+b") as file:
        file.seek(packet.pos)
        file.write(bytes(packet.size))
    return float(packet.pts * packet.time_base)
