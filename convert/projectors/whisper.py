"""Whisper's encoder, as Qwen2-Audio, Audio Flamingo 3 and Voxtral have it, each with its own last layers."""

from ...core.documents import read_json
from ...core.errors import SourceError
from ...core.source import SourceFiles
from ...formats.header import f32, flag, string, u32
from ...formats.projector import AFTER_SOUND, BEFORE_SOUND, HEARS
from ..checkpoint.config import Config
from ..checkpoint.lazy import zeros
from ..checkpoint.select import COMPLETE_COPY
from ..mapping.mapper import Block, Mapper
from ..mapping.vision import Tower

# libmtmd's own type for Voxtral averages each two frames, which Voxtral does not. That for GLM-ASR computes
# Voxtral's features.
KINDS = {"qwen2_audio": "qwen2a", "audioflamingo3": "musicflamingo", "voxtral": "glma"}
MODEL_TYPES = tuple(KINDS)
TENSORS = r"(audio_tower|multi_modal_projector)\..*"
EPSILON = 1e-5
# libmtmd takes 30 seconds at a time.
POSITIONS = 1500


def map_tower(tower: Tower) -> None:
    m, config = tower.m, tower.m.config.part("audio_config")
    if m.config.type == "qwen2_audio":
        config.also_call({
            "hidden_size": "d_model", "intermediate_size": "encoder_ffn_dim",
            "num_hidden_layers": "encoder_layers", "num_attention_heads": "encoder_attention_heads",
        })  # fmt: skip
    _map_sizes(m, config, tower.text_width)
    width, inner = config.size("hidden_size"), config.size("intermediate_size")
    _map_encoder(m, config, width, inner)
    if m.config.type == "voxtral":
        _map_voxtrals_end(m, width, inner, tower.text_width)
        return
    m.copy("a.post_ln", "audio_tower.layer_norm", (width,), bias=True)
    if m.config.type == "qwen2_audio":
        m.copy("mm.a.fc", "multi_modal_projector.linear", (tower.text_width, width), bias=True)
    else:
        _map_two_layers(m, width, tower.text_width, bias=m.config.get("projector_bias"))


def _map_sizes(m: Mapper, config: Config, text_width: int) -> None:
    config.require("activation_function", "gelu")
    config.require("max_source_positions", POSITIONS)
    m.begin("clip", "embedding")
    m.metadata |= {"general.type": string("mmproj"), HEARS: flag(True)}
    m.key("projector_type", string(KINDS[m.config.type]))
    m.key("audio.projection_dim", u32(text_width))
    m.key("audio.attention.layer_norm_epsilon", f32(EPSILON))
    for key, setting in {
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "block_count": "num_hidden_layers",
        "attention.head_count": "num_attention_heads",
        "num_mel_bins": "num_mel_bins",
    }.items():
        m.key(f"audio.{key}", u32(config.size(setting)))


def _map_encoder(m: Mapper, config: Config, width: int, inner: int) -> None:
    for number, inputs in ((1, config.size("num_mel_bins")), (2, width)):
        source = f"audio_tower.conv{number}"
        m.put(f"a.conv1d.{number}.weight", m.take(f"{source}.weight", (width, inputs, 3)), "F32")
        m.put(f"a.conv1d.{number}.bias", m.take(f"{source}.bias", (width,)).reshaped(width, 1), "F32")
    m.put("a.position_embd.weight", m.take("audio_tower.embed_positions.weight", (POSITIONS, width)), "F32")
    for number in range(config.size("num_hidden_layers")):
        block = Block(m, f"audio_tower.layers.{number}.", f"a.blk.{number}.")
        block.copy("ln1", "self_attn_layer_norm", (width,), bias=True)
        block.copy("ln2", "final_layer_norm", (width,), bias=True)
        for name in ("q", "k", "v", "out"):
            block.copy(f"attn_{name}", f"self_attn.{name}_proj", (width, width), bias=name != "k")
        block.copy("ffn_up", "fc1", (inner, width), bias=True)
        block.copy("ffn_down", "fc2", (width, inner), bias=True)


def _map_two_layers(m: Mapper, inputs: int, width: int, *, bias: bool) -> None:
    m.config.require("projector_hidden_act", "gelu")
    for number, shape in ((1, (width, inputs)), (2, (width, width))):
        m.copy(f"mm.a.mlp.{number}", f"multi_modal_projector.linear_{number}", shape, bias)
        if not bias:
            m.put(f"mm.a.mlp.{number}.bias", zeros(width))


def _map_voxtrals_end(m: Mapper, width: int, inner: int, text_width: int) -> None:
    """This type puts a row before a sound and one after. Voxtral has a token before it, and none after."""
    m.key("audio.projector.stack_factor", u32(inner // width))
    m.copy("mm.a.norm_pre", "audio_tower.layer_norm", (width,), bias=True)
    _map_two_layers(m, inner, text_width, bias=False)
    table = m.take("embed_tokens.weight", (m.config.part("text_config").size("vocab_size"), text_width))
    for name, token in zip((BEFORE_SOUND, AFTER_SOUND), _start_and_space(m.files), strict=True):
        m.put(name, table.outputs([token], f"row {token}").reshaped(text_width))


def _start_and_space(files: SourceFiles) -> tuple[int, int]:
    """The ids of [BEGIN_AUDIO] and of a space."""
    tokenizer, tekken = read_json(files, "tokenizer.json"), read_json(files, "tekken.json")
    try:
        if tokenizer:
            added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
            return added["[BEGIN_AUDIO]"], tokenizer["model"]["vocab"]["Ġ"]
        added = {token["token_str"]: token["rank"] for token in tekken["special_tokens"]}
        return added["[BEGIN_AUDIO]"], tekken["config"]["default_num_special_tokens"] + ord(" ")
    except (KeyError, TypeError):
        raise SourceError("Voxtral's tokenizer lacks the token [BEGIN_AUDIO].", COMPLETE_COPY) from None
