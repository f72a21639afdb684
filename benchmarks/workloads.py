"""What `python -m benchmarks` times: twenty workloads in four groups, and a wider group that runs on request."""

from dataclasses import dataclass

from benchmarks import builders, classical, exports, feeds, padded, quantized, sources, vision
from benchmarks.comparison import LOW_PRECISION_TOLERANCE, TOLERANCE
from benchmarks.feeds import Feeds
from benchmarks.sources import Source

DEFAULT_GROUPS = ("tiny", "small", "mid", "dense")


@dataclass(frozen=True)
class Workload:
    name: str
    group: str
    path: Source  # fetches or builds the model on first use
    feeds: Feeds  # the calls cycle through these
    tolerance: float = TOLERANCE  # the largest difference allowed, over the output's largest magnitude
    multiply_adds: float = 0  # per call, where arithmetic sets the floor
    weight_bytes: float = 0  # read per call, where memory sets the floor
    skip_padding: bool = False  # bbrt's option


def _minilm_tokens(batch: int, *lengths: int) -> Feeds:
    return feeds.tokens(batch, lengths, types=True)


def _quantized(name: str, path: Source, make: Feeds) -> Workload:
    return Workload(name, "quantized", path, make, LOW_PRECISION_TOLERANCE)


def _more(
    name: str, path: Source, small: Feeds, large: Feeds, awkward: Feeds, tolerance: float = TOLERANCE
) -> list[Workload]:
    sizes = {"small": small, "large": large, "awkward": awkward}
    return [Workload(f"{name}_{size}", "more", path, make, tolerance) for size, make in sizes.items()]


_TABLES = feeds.table(1), feeds.table(10_000), feeds.table(37)
_TEXTS = feeds.tokens(1, [16], mask=False), feeds.tokens(16, [128], mask=False), feeds.tokens(3, [37], mask=False)
_IMAGES = feeds.images(1, 96, 96), feeds.images(8, 224, 224), feeds.images(3, 131, 173)
_PATCHED_IMAGES = feeds.images(1, 56, 56), feeds.images(1, 448, 448), feeds.images(3, 98, 154)
_SENTENCES = feeds.tokens(1, [8]), feeds.tokens(4, [128]), feeds.tokens(3, [37])
_DECODING = feeds.decoding(1, range(64, 72)), feeds.decoding(128, [1]), feeds.decoding(5, [333])

WORKLOADS = [
    Workload("add_16", "tiny", builders.add, feeds.normal(a=(16,), b=(16,))),
    Workload("mlp_1", "tiny", builders.mlp, feeds.normal(x=(1, 64))),
    Workload("logreg_1", "tiny", classical.logreg, feeds.table(1)),
    Workload("forest_1", "tiny", classical.forest, feeds.table(1)),
    Workload("forest_1000", "small", classical.forest, feeds.table(1000)),
    Workload("chain_1m", "small", builders.chain, feeds.normal(a=(2**20,), b=(2**20,))),
    Workload("silero_vad", "small", sources.silero_vad, feeds.voice_activity, multiply_adds=0.69e6),
    Workload("oww_mel", "small", sources.oww_mel, feeds.wake_word_audio, multiply_adds=2.185e6),
    Workload("oww_embed", "small", sources.oww_embed, feeds.normal(input_1=(1, 76, 32, 1)), multiply_adds=41.75e6),
    Workload("ocr_cls", "small", sources.ocr_cls, feeds.page(48, 192), multiply_adds=16.22e6),
    Workload("magika", "small", sources.magika, feeds.file_bytes, multiply_adds=365.1e6),
    Workload("ocr_det", "mid", sources.ocr_det, feeds.page(480, 640), multiply_adds=1719e6),
    Workload("ocr_rec", "mid", sources.ocr_rec, feeds.page(48, 320), multiply_adds=699.4e6),
    Workload("minilm_16", "mid", sources.minilm, _minilm_tokens(1, 16), weight_bytes=42.5e6),
    Workload("minilm_varied", "mid", sources.minilm, _minilm_tokens(1, *range(4, 64)), multiply_adds=360.6e6),
    Workload("minilm_int8_32", "mid", sources.minilm_int8, _minilm_tokens(1, 32), LOW_PRECISION_TOLERANCE),
    # Counted for this feed: the work grows with the length of the speech that its phonemes make.
    Workload("piper", "mid", sources.piper, feeds.phonemes, multiply_adds=5650e6),
    Workload("minilm_8x128", "dense", sources.minilm, _minilm_tokens(8, 128), multiply_adds=11_426e6),
    Workload("resnet50", "dense", exports.resnet50, feeds.images(1, 224, 224), multiply_adds=4071e6),
    Workload("gpt2_decode", "dense", exports.distilgpt2, feeds.decoding(1, range(64, 72)), weight_bytes=327.5e6),
    Workload("detector_640", "vision", vision.detector, feeds.images(1, 640, 640)),
    Workload("mobilenet_v1_224", "vision", vision.separable, feeds.images(1, 224, 224)),
    Workload("mobilenet_v2_224", "vision", exports.mobilenet_v2, feeds.images(1, 224, 224)),
    Workload("efficientnet_224", "vision", vision.excited, feeds.images(1, 224, 224)),
    Workload("patch_detector", "vision", vision.patch_detector, feeds.images(1, 400, 640)),
    Workload("unet_3d", "vision", vision.unet_3d, feeds.normal(volume=(1, 1, 48, 48, 48))),
    Workload("reverse_channels", "images", vision.reverse_channels, vision.frame),
    Workload("resize_frame", "images", vision.resize_frame, vision.frame),
    Workload("letterbox", "images", vision.letterbox, vision.frame),
    Workload("frame_detector", "images", vision.frame_detector, vision.frame),
    Workload("warp", "images", vision.warp, vision.turned_image),
    Workload("sentences_kept", "padded", sources.minilm, padded.sentences),
    Workload("sentences_skipped", "padded", sources.minilm, padded.sentences, skip_padding=True),
    Workload("sentences_classified", "padded", padded.minilm_classifier, padded.sentences),
    Workload("query_kept", "padded", sources.minilm, padded.query),
    Workload("query_skipped", "padded", sources.minilm, padded.query, skip_padding=True),
    _quantized("mobilenet_v2_qdq_1", quantized.mobilenet_v2_qdq, feeds.images(1, 224, 224)),
    _quantized("mobilenet_v2_qdq_8", quantized.mobilenet_v2_qdq, feeds.images(8, 224, 224)),
    _quantized("qdq_resnet50", quantized.resnet50_qdq, feeds.images(1, 224, 224)),
    _quantized("distilbert_int8", quantized.distilbert_int8, feeds.tokens(4, [90])),
    *_more("lstm_text", exports.lstm_text, *_TEXTS),
    *_more("gru_text", exports.gru_text, *_TEXTS),
    *_more("lightgbm", classical.lightgbm, *_TABLES),
    *_more("xgboost", classical.xgboost, *_TABLES),
    *_more("dinov2", exports.dinov2, *_PATCHED_IMAGES),
    *_more("mobilenet_v2", exports.mobilenet_v2, *_IMAGES),
    *_more("resnet18_qdq", quantized.resnet18_qdq, *_IMAGES, tolerance=LOW_PRECISION_TOLERANCE),
    *_more("distilbert", exports.distilbert, *_SENTENCES),
    *_more("distilgpt2_4bit", quantized.distilgpt2_4bit, *_DECODING),
    # Whisper always hears 30 seconds, so only its batch is open.
    Workload("whisper_encoder_small", "more", exports.whisper_encoder, feeds.normal(input_features=(1, 80, 3000))),
    Workload("whisper_encoder_large", "more", exports.whisper_encoder, feeds.normal(input_features=(3, 80, 3000))),
]
