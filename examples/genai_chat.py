"""Chat with a folder that `qdqsel llm export` wrote: `python genai_chat.py FOLDER`.

Each line of stdin is a question. It needs only `pip install onnxruntime-genai onnxruntime-qnn`.
"""

import json
import sys

import onnxruntime_genai as og
import onnxruntime_qnn as qnn

og.disable_telemetry_events()
og.register_execution_provider_library("QNNExecutionProvider", qnn.get_library_path())
config = og.Config(sys.argv[1])
if sys.platform == "linux":  # the DSP finds its libraries only beside an absolute path
    config.set_provider_option("QNN", "backend_path", qnn.get_qnn_htp_path())
else:
    config.set_provider_option("QNN", "backend_type", "htp")
model = og.Model(config)
tokenizer, generator = og.Tokenizer(model), og.Generator(model, og.GeneratorParams(model))

messages, seen = [], ""  # the conversation, and how much of its text the generator has
for line in sys.stdin:
    messages.append({"role": "user", "content": line.strip()})
    prompt = tokenizer.apply_chat_template(json.dumps(messages), add_generation_prompt=True)
    if not prompt.startswith(seen):  # the template has rewritten an earlier turn, and this model cannot rewind
        generator, seen = og.Generator(model, og.GeneratorParams(model)), ""
    generator.append_tokens(tokenizer.encode(prompt.removeprefix(seen)))
    stream, answer = tokenizer.create_stream(), ""
    while True:
        generator.generate_next_token()
        if generator.is_done():
            break
        answer += (text := stream.decode(generator.get_next_tokens()[0]))
        print(text, end="", flush=True)
    print()
    messages.append({"role": "assistant", "content": answer})
    seen = prompt + answer
