"""Transcribe 16 kHz mono WAV files with Whisper, through optimum. Usage: transcribe.py MODEL_FOLDER CLIP.wav..."""

import sys
import wave

import numpy as np
from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
from transformers import WhisperProcessor

folder, *clips = sys.argv[1:]
model, processor = ORTModelForSpeechSeq2Seq.from_pretrained(folder), WhisperProcessor.from_pretrained(folder)
for clip in clips:
    with wave.open(clip) as file:
        sound = np.frombuffer(file.readframes(-1), np.int16) / 32768
    features = processor(sound, sampling_rate=16000, return_tensors="pt").input_features
    print(processor.decode(model.generate(features, language="en")[0], skip_special_tokens=True).strip())
