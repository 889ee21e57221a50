"""The two ends of a model: its token embedding, and its output head or pooling."""

from collections.abc import Sequence
from typing import NamedTuple

from gguf.constants import PoolingType

from ...core.errors import SourceError
from ...formats.header import f32, flag, string, u32
from ...formats.vocab import RERANK_TEMPLATE
from ..checkpoint.lazy import Lazy
from ..checkpoint.ranking import RERANK_PROMPT, is_reranker, verdict_tokens
from .attention import Heads, map_sizes
from .mapper import Mapper

LANGUAGE_HEADS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel", "WithLMHeadModel", "Model")
ENCODER_HEADS = ("Model", "ForMaskedLM", "ForPreTraining", "ForSequenceClassification")


def require_head(m: Mapper, heads: Sequence[str]) -> None:
    if m.head not in heads:
        m.config.refuse("architectures", f"llama.cpp cannot run a {m.head} head on {m.config.type}")


def begin_decoder(m: Mapper, architecture: str, own_head_size: bool = True) -> Heads:
    """A decoder that sentence-transformers pools is an embedding model."""
    ranks = m.may_rank and is_reranker(m.files)
    require_head(m, (*LANGUAGE_HEADS, *["ForSequenceClassification"] * ranks))
    m.begin(architecture, "reranker" if ranks else "embedding" if m.pooling else "causal")
    m.config.require("is_causal", True)
    if architecture != "gemma-embedding":
        m.config.require("use_bidirectional_attention", False, "vision")
    m.skip(r".*\.rotary_emb\.inv_freq|rotary_emb\.inv_freq")  # Older transformers saved this constant.
    if m.pooling:
        map_pooling(m)
    return map_sizes(m, m.config.size("max_position_embeddings"), own_head_size)


class Ends(NamedTuple):
    """The source's names, and GGUF's for the last norm."""

    embedding: str = "embed_tokens.weight"
    norm: str = "norm"
    target_norm: str = "output_norm"
    epsilon: str = "rms_norm_eps"


def map_decoder_ends(
    m: Mapper, plus: float = 0, head_needed: bool = False, names: Ends | None = None
) -> None:
    """`plus` is added to the norm's weights. Where the head is `needed`, llama.cpp cannot tie it."""
    names = names or Ends()
    m.key("attention.layer_norm_rms_epsilon", f32(m.config.number(names.epsilon)))
    embedding = map_embedding(m, names.embedding)
    m.copy(names.target_norm, names.norm, embedding.shape[1:], plus=plus)
    if m.kind != "reranker" and (
        head := own_head(m, names.embedding) or (embedding if head_needed else None)
    ):
        m.put("output.weight", head)


def map_verdict(m: Mapper) -> None:
    """llama.cpp scores a pair by the softmax of two rows, at the last token of the file's prompt."""
    width = m.config.size("hidden_size")
    if m.head == "ForSequenceClassification":
        if len(m.config.get("id2label", {})) != 1:
            m.config.refuse("id2label", "a reranker has one label")
        # Against a row of zeros, the softmax is the score's sigmoid.
        rows = m.take("score.weight", (1, width)).outputs([0, 0], "twice").times([1, 0])
    else:
        head = own_head(m, Ends().embedding) or m.take(Ends().embedding, _table_shape(m))
        ids = verdict_tokens(m.files) if m.weights else (0, 1)
        rows = head.outputs(ids, f"rows {ids}")
    m.put("cls.output.weight", rows, "F32")
    m.key("classifier.output_labels", string(["yes", "no"]))
    m.key("pooling_type", u32(int(PoolingType.RANK)))
    m.metadata[RERANK_TEMPLATE] = string(RERANK_PROMPT)


def map_embedding(m: Mapper, name: str, scale: float = 1) -> Lazy:
    # Of two tied tensors, a save may keep either.
    only_head = _tied(m) and m.has("lm_head.weight") and not m.has(name)
    embedding = m.take("lm_head.weight" if only_head else name, _table_shape(m))
    m.put("token_embd.weight", embedding.times(scale))
    return embedding


def own_head(m: Mapper, embedding: str) -> Lazy | None:
    """The output head, unless it is the embedding. As in transformers, a saved head wins over a tie."""
    if m.has("lm_head.weight"):
        if m.has(embedding):
            return m.take("lm_head.weight", _table_shape(m))
        return None
    if m.weights and m.kind != "embedding" and not _tied(m):
        raise SourceError(
            "The weights lack lm_head.weight, and config.json does not tie the output head to the embedding.",
            "Save the model with its head. Set tie_word_embeddings to true only if it was trained that way.",
        )
    m.spare_tensors.add("output.weight")
    return None


def begin_encoder(m: Mapper, architecture: str, context: int) -> Heads:
    require_head(m, ENCODER_HEADS)
    m.begin(architecture, "reranker" if m.head == "ForSequenceClassification" else "embedding")
    m.key("attention.causal", flag(False))
    m.key("feed_forward_length", u32(m.config.size("intermediate_size")))
    map_pooling(m)
    return map_sizes(m, context, own_head_size=False)


def map_pooling(m: Mapper) -> None:
    mode = "rank" if m.kind == "reranker" else m.pooling
    m.key("pooling_type", u32(int(PoolingType[(mode or "mean").upper()])))
    if mode in (None, "rank"):  # llama-server's --rerank chooses the second by itself.
        m.free_keys.add(f"{m.architecture}.pooling_type")
    if mode is None:
        m.notes.append(
            "The source names no pooling, so the file takes the mean, as sentence-transformers would."
        )


def map_labels(m: Mapper) -> int:
    """Write a classifier's labels, and count them."""
    names = m.config.get("id2label", {})
    if not names:
        m.config.refuse("id2label", "a classifier needs at least one label")
    labels = [str(names[number]) for number in sorted(names, key=int)]
    m.key("classifier.output_labels", string(labels))
    return len(labels)


def _tied(m: Mapper) -> bool:
    if m.weights and m.weights.head_is_tied:
        return True
    # T5's config class overwrites what the file says.
    return bool(m.config.written.get("tie_word_embeddings", m.config.get("tie_word_embeddings")))


def _table_shape(m: Mapper) -> tuple[int, int]:
    return m.config.size("vocab_size"), m.config.size("hidden_size")
