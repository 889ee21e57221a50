"""The source as a model of transformers, with unread weights. This imports torch."""

import re
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from ..core.child import ChildFailed
from .adapter import with_adapter, with_former_modules
from .checkpoint import Checkpoint
from .own_code import own_class_and_config
from .settings import make_config, text_config
from .uneven_layers import config_for_layers
from .unread import loading

MODEL_CLASSES = {
    "causal": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "seq2seq": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "reranker": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "embedding": "MODEL_MAPPING",
}
# The others leave out softcaps and sinks, or take all experts at once.
PLAIN_KERNELS = {"attn_implementation": "eager", "experts_implementation": "eager"}
PLAIN_RUN = {"use_cache": False, "return_dict": True, "output_router_logits": False}
# A text runs without these. BERT's pooler plays no part in token states.
TOWERS = re.compile(r"vision|visual|audio|projector|connector")
AUDIO, NOTHING = re.compile("audio"), re.compile("$^")
POOLER = "pooler."


def class_and_config(source: Checkpoint, changes: Mapping[str, Any]) -> tuple[Any, Any]:
    """Some text models run only inside their multimodal one. The config then has a `text_config`."""
    if source.code:
        model_class, config = own_class_and_config(source.code, source.kind)
    else:
        config = text_config(source.written)
        name = MODEL_CLASSES["causal" if source.verdict_tokens else source.kind]
        if source.kind == "embedding" and hasattr(config, "num_decoder_layers"):
            name = "MODEL_FOR_TEXT_ENCODING_MAPPING"
        classes = getattr(transformers, name)
        if type(config) not in classes:
            config = make_config(source.written["model_type"], source.written)
            classes = transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
        model_class = classes[type(config)]
    getattr(config, "text_config", config).update({**changes, **PLAIN_RUN})
    return model_class, config


def load_model(
    source: Checkpoint, model_class: Any, config: Any, state: dict[str, Any], *, with_towers: bool = False
) -> Any:
    kernels = {} if source.code else dict(PLAIN_KERNELS)
    if with_towers:  # An image has thousands of patches, for which plain attention is slow.
        kernels.pop("attn_implementation", None)
    if source.adapter:
        state = with_former_modules(state, source.adapter)
    with loading(), config_for_layers(model_class, config) as shared:
        model, found = model_class.from_pretrained(
            None, config=shared, state_dict=state, dtype=torch.float32, output_loading_info=True, **kernels
        )
    # Of a model that sees and hears, only the vision tower is run.
    unused = (AUDIO if hasattr(config, "vision_config") else NOTHING) if with_towers else TOWERS
    for name in sorted(found["missing_keys"]):  # transformers fills these with noise.
        is_unused = source.kind == "embedding" and name.startswith(POOLER)
        if not is_unused and not unused.search(name):
            raise ChildFailed(f"transformers does not find {name} in the weights.")
    model.requires_grad_(False)
    return (with_adapter(model, source.adapter) if source.adapter else model).eval()
