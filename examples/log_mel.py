"""Computes Whisper's log-mel spectrogram with ridgeline.rfft, and compares it with Hugging Face's feature extractor.

python examples/log_mel.py [speech.wav]
"""

import argparse
import math
import wave

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import WhisperFeatureExtractor

import ridgeline

RATE = 16_000
WINDOW = 400
HOP = 160
SAMPLES = 30 * RATE
MELS = 80
TOLERANCE = 1e-4


def mel_filters() -> Tensor:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz and logarithmic above."""
    log_step = math.log(6.4) / 27
    mels = torch.linspace(0, 15 + math.log(RATE / 2 / 1000) / log_step, MELS + 2, dtype=torch.float64)
    edges = torch.where(mels < 15, mels * 200 / 3, 1000 * torch.exp((mels - 15) * log_step))[:, None]
    low, middle, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = torch.linspace(0, RATE / 2, WINDOW // 2 + 1, dtype=torch.float64)
    triangles = torch.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle)).clamp(min=0)
    return (triangles * 2 / (high - low)).float()


def log_mel(audio: Tensor) -> Tensor:
    """[MELS, 3000] features of the first 30 seconds."""
    audio = F.pad(audio, (0, SAMPLES - len(audio)))
    frames = F.pad(audio[None], (WINDOW // 2, WINDOW // 2), mode="reflect")[0].unfold(0, WINDOW, HOP)[:-1]
    spectrum = ridgeline.rfft(frames * torch.hann_window(WINDOW, device=audio.device))
    power = torch.view_as_real(spectrum).square().sum(-1)
    decades = (mel_filters().to(audio.device) @ power.T).clamp(min=1e-10).log10()
    return (torch.maximum(decades, decades.max() - 8) + 4) / 4


def read_audio(path: str) -> Tensor:
    with wave.open(path) as file:
        if (file.getframerate(), file.getnchannels(), file.getsampwidth()) != (RATE, 1, 2):
            raise SystemExit(f"{path} must have one channel of 16-bit samples at {RATE} Hz")
        return torch.frombuffer(bytearray(file.readframes(SAMPLES)), dtype=torch.int16) / 32768


def rising_tone() -> Tensor:
    seconds = torch.arange(10 * RATE, dtype=torch.float64) / RATE
    noise = torch.randn(len(seconds), generator=torch.Generator().manual_seed(0))
    return 0.5 * torch.sin(2 * math.pi * (100 + 350 * seconds) * seconds).float() + 0.01 * noise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wav", nargs="?", help="16 kHz mono; the default is a rising tone in noise")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    audio = read_audio(arguments.wav) if arguments.wav else rising_tone()

    ours = log_mel(audio.to(arguments.device)).cpu()
    theirs = WhisperFeatureExtractor()(audio.numpy(), sampling_rate=RATE, return_tensors="pt").input_features[0]
    difference = float((ours - theirs).abs().max())
    print(f"{list(ours.shape)} features on {arguments.device}; largest difference from Whisper's: {difference:.1e}")
    if not difference < TOLERANCE:
        raise SystemExit(f"that is more than {TOLERANCE}")


if __name__ == "__main__":
    main()
