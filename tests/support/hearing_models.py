"""Tiny text models behind Whisper's real encoder."""

from pathlib import Path

from .seeing_models import ROWS, TEMPLATE
from .tiny_models import add_tokenizer, family_settings, randomized

WHISPER = "openai/whisper-tiny"
ENCODER = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 4, "num_attention_heads": 6}
AS_IN_WHISPER = {"d_model": 384, "encoder_ffn_dim": 1536, "encoder_layers": 4, "encoder_attention_heads": 6}
# The text model, the encoder, and the tokens of a sound, of which its features replace the second.
FAMILIES = {
    "qwen2_audio": ("qwen2", AS_IN_WHISPER, ["<|audio_bos|>", "<|AUDIO|>", "<|audio_eos|>"]),
    "voxtral": ("llama", ENCODER, ["[BEGIN_AUDIO]", "[AUDIO]"]),
    "audioflamingo3": ("qwen2", ENCODER, ["<unused>", "<sound>"]),
}


def hearing_checkpoint(folder, family):
    import transformers

    text_type, encoder, tokens = FAMILIES[family]
    text = {"model_type": text_type, "vocab_size": ROWS, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=text | family_settings(text_type, 64),
        audio_config=encoder | {"num_mel_bins": 80},
        audio_token_id=301,
    )
    model = randomized(transformers.AutoModelForSeq2SeqLM.from_config(config), family)
    model.model.audio_tower.load_state_dict(
        transformers.WhisperModel.from_pretrained(WHISPER).encoder.state_dict()
    )
    model.save_pretrained(folder)
    transformers.WhisperFeatureExtractor.from_pretrained(WHISPER).save_pretrained(folder)
    add_tokenizer(folder)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.chat_template = TEMPLATE.replace("IMAGE", "".join(tokens).removeprefix("<unused>"))
    tokenizer.save_pretrained(folder)
    return Path(folder)
