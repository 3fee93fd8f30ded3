"""Ask models that see to describe the photograph that matplotlib ships, in transformers.

python benchmarks/describe_picture.py HuggingFaceTB/SmolVLM-256M-Instruct out/export
"""

import sys

from matplotlib.cbook import get_sample_data
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

if __name__ == "__main__":
    picture = Image.open(get_sample_data("grace_hopper.jpg"))
    content = [{"type": "image"}, {"type": "text", "text": "Describe this picture."}]
    for name in sys.argv[1:]:
        processor, model = AutoProcessor.from_pretrained(name), AutoModelForImageTextToText.from_pretrained(name)
        prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        inputs = processor(text=prompt, images=[picture], do_image_splitting=False, return_tensors="pt").to(model.dtype)
        answer = model.generate(**inputs, max_new_tokens=40, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        print(f"{name}: {processor.decode(answer, skip_special_tokens=True)!r}")
