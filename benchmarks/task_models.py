"""Export a public model with inputs for it. It needs torch, transformers, timm and scikit-image.

Usage: task_models.py NAME FOLDER. It writes model.onnx, seen.npz and new.npz, whose inputs share no text or photo.
"""

import pydoc_data.topics
import sys
from pathlib import Path

import numpy as np
import skimage
import torch
import transformers

SEEN, NEW = 30, 100
QUESTIONS = ("What is described?", "What is returned?", "When does it happen?", "What is raised?")
PHOTOS = ("astronaut", "coffee", "rocket"), ("chelsea", "camera", "clock", "coins", "brick")


def paragraphs():
    """From Python's language reference."""
    texts = (text for _, text in sorted(pydoc_data.topics.topics.items()))
    found = dict.fromkeys(" ".join(each.split()) for text in texts for each in text.split("\n\n"))
    return [each for each in found if len(each) > 300 and "::=" not in each][: SEEN + NEW]


def tokenized(name, length, *texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer(*texts, padding="max_length", truncation=True, max_length=length, return_tensors="np")
    return {key: batch[key] for key in ("input_ids", "attention_mask")}


def embedder(name):
    return transformers.AutoModel, ["last_hidden_state"], tokenized(name, 128, paragraphs())


def answerer(name):
    texts = paragraphs()
    inputs = tokenized(name, 384, [QUESTIONS[n % len(QUESTIONS)] for n in range(len(texts))], texts)
    return transformers.AutoModelForQuestionAnswering, ["start_logits", "end_logits"], inputs


def photos(side):
    rng = np.random.default_rng(0)

    def crop(name):
        photo = getattr(skimage.data, name)()
        size = int(min(photo.shape[:2]) * rng.uniform(0.5, 1))
        top, left = (rng.integers(length - size + 1) for length in photo.shape[:2])
        pixels = skimage.transform.resize(np.atleast_3d(photo)[top : top + size, left : left + size], (side, side))
        return np.float32((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)

    images = [crop(names[n % len(names)]) for names, count in zip(PHOTOS, (SEEN, NEW)) for n in range(count)]
    return {"pixel_values": np.array(images)}


def classifier(_):
    return transformers.AutoModelForImageClassification, ["logits"], photos(224)


def detector(_):
    return transformers.AutoModelForObjectDetection, ["logits", "pred_boxes"], photos(800)


MODELS = {
    "microsoft/resnet-50": classifier,
    "sentence-transformers/all-mpnet-base-v2": embedder,
    "distilbert/distilbert-base-cased-distilled-squad": answerer,
    "facebook/detr-resnet-50": detector,
}


class Plain(torch.nn.Module):
    def __init__(self, model, inputs, outputs):
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *values):
        results = self.model(**dict(zip(self.inputs, values)))
        return tuple(results[name] for name in self.outputs)


if __name__ == "__main__":
    name, folder = sys.argv[1], Path(sys.argv[2])
    kind, outputs, inputs = MODELS[name](name)
    model = Plain(kind.from_pretrained(name, attn_implementation="eager"), list(inputs), outputs).eval()
    example = tuple(torch.from_numpy(each[:1]) for each in inputs.values())
    names = {"input_names": list(inputs), "output_names": outputs}
    torch.onnx.export(model, example, folder / "model.onnx", **names, dynamo=False, opset_version=20)
    for file, rows in (("seen", slice(SEEN)), ("new", slice(SEEN, None))):
        np.savez(folder / f"{file}.npz", **{key: each[rows, None] for key, each in inputs.items()})
