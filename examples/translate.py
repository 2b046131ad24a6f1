"""Translate each line of a file into German with T5, through optimum. Usage: translate.py MODEL_FOLDER TEXT_FILE"""

import sys
from pathlib import Path

from optimum.onnxruntime import ORTModelForSeq2SeqLM
from transformers import AutoTokenizer

folder, text = sys.argv[1:]
model, tokenizer = ORTModelForSeq2SeqLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
for line in Path(text).read_text("utf-8").splitlines():
    source = tokenizer(f"translate English to German: {line}", return_tensors="pt")
    print(tokenizer.decode(model.generate(**source, max_new_tokens=64)[0], skip_special_tokens=True))
