"""A tiny Llama that really is trained: it has learnt the built-in prose and chats by heart."""

from tokenizers import AddedToken

from ggufpress.measure.texts import builtin_chats, builtin_prose

from .tiny_models import write_json
from .trained import sentencepiece_as_json, sentencepiece_model

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
STEPS = 150


def taught_checkpoint(folder, prepend_scheme="first"):
    """With `first`, its tokenizer is set up as Mistral v0.3's is, and has ChatML's tokens added."""
    import torch
    import transformers

    tokenizer = sentencepiece_as_json(sentencepiece_model(), prepend_scheme)
    tokenizer.add_special_tokens(
        [AddedToken(text, normalized=False) for text in ("<|im_start|>", "<|im_end|>")]
    )
    turns = [f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in builtin_chats()[:10]]
    texts = ["".join(turns[start : start + 2]) for start in range(0, len(turns), 2)]
    rows = [tokenizer.encode(text).ids[:300] for text in (builtin_prose(), *texts)]
    labels = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, -100)

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=tokenizer.get_vocab_size(),
        eos_token_id=tokenizer.token_to_id("<|im_end|>"),
        max_position_embeddings=1024,
        tie_word_embeddings=True,
        **sizes,
    )
    model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for _ in range(STEPS):
        optimizer.zero_grad()
        model(labels.clamp(min=0), labels=labels).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"bos_token": "<s>", "eos_token": "<|im_end|>", "unk_token": "<unk>", "chat_template": CHATML}
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **named})
    return folder
